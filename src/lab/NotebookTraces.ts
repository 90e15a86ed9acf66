import { isCodeCellModel, type ICellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { IOutputModel } from '@jupyterlab/rendermime';
import type { Kernel, KernelMessage } from '@jupyterlab/services';
import { batch, computed, signal } from '@preact/signals';
import { isStreamMessage, type StreamMessage } from '../model/feed';
import { isRecord } from '../model/parse';
import { adoptRun, deliverResult } from './lostOutputs';
import { MIME_TYPE, traceFromOutput, traceWithId, type OpenTrace } from './traces';

const MAX_TRACES = 30;

const ENDINGS: Partial<Record<Kernel.Status, string>> = {
  restarting: 'Kernel restarted',
  autorestarting: 'Kernel died',
  terminating: 'Kernel stopped',
  dead: 'Kernel stopped',
};

const startOf = ({ feed }: OpenTrace) => feed.trace.peek()?.started ?? 0;

/** One notebook's traces, from its saved outputs and from its kernel. */
export class NotebookTraces {
  /** Newest first. */
  readonly all = signal<readonly OpenTrace[]>([]);
  /** Null follows the newest. */
  readonly chosen = signal<OpenTrace | null>(null);
  readonly current = computed(() => this.chosen.value ?? this.all.value[0] ?? null);

  constructor(readonly panel: NotebookPanel) {
    // The session context outlives restarts and changes of kernel, so these connect once.
    const { sessionContext, context } = panel;
    sessionContext.iopubMessage.connect(this.onMessage, this);
    sessionContext.statusChanged.connect(this.onStatus, this);
    sessionContext.kernelChanged.connect(this.onKernelChanged, this);
    const { cells } = context.model;
    cells.changed.connect((_, { newValues }) => newValues.forEach(this.watch), this);
    [...cells].forEach(this.watch);
  }

  private readonly watch = (cell: ICellModel): void => {
    if (!isCodeCellModel(cell)) return;
    const { outputs } = cell;
    for (let index = 0; index < outputs.length; index++) this.read(outputs.get(index));
    outputs.changed.connect((_, { type, newValues }) => {
      if (type === 'add' || type === 'set') newValues.forEach(this.read);
    }, this);
  };

  private readonly read = (output: IOutputModel): void => {
    const data = output.data[MIME_TYPE];
    if (data !== undefined) this.add(traceFromOutput(data));
  };

  private onMessage(
    _: unknown,
    { header, parent_header: request, content }: KernelMessage.IMessage,
  ): void {
    if (!('data' in content) || !isRecord(content.data)) return;
    if (header.msg_type === 'update_display_data') {
      const us = this.panel.sessionContext.session?.kernel?.clientId;
      deliverResult(this.panel, content.data, 'session' in request && request.session === us);
    } else if (header.msg_type === 'comm_msg' && isStreamMessage(content.data.content)) {
      this.receive(content.data.content);
    }
  }

  private receive(message: StreamMessage): void {
    const trace = traceWithId(message.id);
    trace.feed.receive(message);
    if (message.gradviz !== 'snapshot' || this.all.peek().includes(trace)) return;
    this.add(trace);
    const data = trace.feed.trace.peek();
    if (data && message.seq > 0) adoptRun(this.panel, data);
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    const ending = ENDINGS[status];
    if (ending) this.stall(ending);
  }

  private onKernelChanged(_: unknown, change: { oldValue: unknown; newValue: unknown }): void {
    if (change.oldValue && change.oldValue !== change.newValue) this.stall('Kernel stopped');
  }

  private stall(reason: string): void {
    for (const { feed } of this.all.peek()) feed.stall(reason);
  }

  private add(trace: OpenTrace): void {
    const known = this.all.peek();
    if (known.includes(trace)) return;
    batch(() => {
      this.all.value = [trace, ...known]
        .sort((a, b) => startOf(b) - startOf(a))
        .slice(0, MAX_TRACES);
      this.chosen.value = null;
    });
  }
}
