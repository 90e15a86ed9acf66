import { isCodeCellModel, type ICellModel } from '@jupyterlab/cells';
import { PathExt } from '@jupyterlab/coreutils';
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
  /** Each cell's newest trace, by cell id. */
  private readonly latest = signal<ReadonlyMap<string, OpenTrace>>(new Map());
  private readonly cellIds = new WeakMap<OpenTrace, string>();
  /** One trace for each cell: its newest, unless an older one is the current trace. */
  readonly marked = computed((): OpenTrace[] => {
    const current = this.current.value;
    const byCell = new Map(this.latest.value);
    if (current) byCell.set(this.cellIds.get(current) ?? '', current);
    return [...byCell.values()];
  });
  readonly name = signal('');

  constructor(readonly panel: NotebookPanel) {
    // The session context outlives restarts and changes of kernel, so these connect once.
    const { sessionContext, context } = panel;
    sessionContext.iopubMessage.connect(this.onMessage, this);
    sessionContext.statusChanged.connect(this.onStatus, this);
    sessionContext.kernelChanged.connect(this.onKernelChanged, this);
    const { cells } = context.model;
    cells.changed.connect((_, { type, newValues }) => {
      if (type === 'remove') this.forgetDeletedCells();
      newValues.forEach(this.watch);
    }, this);
    [...cells].forEach(this.watch);
    const rename = () => (this.name.value = PathExt.basename(context.localPath));
    context.pathChanged.connect(rename, this);
    rename();
  }

  /** Makes `trace` the current one, even if it has dropped off the list. */
  choose(trace: OpenTrace): void {
    const known = this.all.peek();
    batch(() => {
      if (!known.includes(trace)) this.all.value = [...known.slice(0, MAX_TRACES - 1), trace];
      this.chosen.value = trace;
    });
  }

  private readonly watch = (cell: ICellModel): void => {
    if (!isCodeCellModel(cell)) return;
    const { outputs } = cell;
    const read = (output: IOutputModel) => {
      const data = output.data[MIME_TYPE];
      if (data !== undefined) this.add(traceFromOutput(data), cell.id);
    };
    for (let index = 0; index < outputs.length; index++) read(outputs.get(index));
    outputs.changed.connect((_, { type, newValues }) => {
      if (type === 'add' || type === 'set') newValues.forEach(read);
    }, this);
  };

  private forgetDeletedCells(): void {
    const ids = new Set([...this.panel.context.model.cells].map(({ id }) => id));
    this.latest.value = new Map([...this.latest.peek()].filter(([id]) => ids.has(id)));
  }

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
    const data = trace.feed.trace.peek();
    this.add(trace, data?.cell_id);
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

  private add(trace: OpenTrace, cellId?: string | null): void {
    const known = this.all.peek();
    batch(() => {
      if (cellId) this.fileUnder(cellId, trace);
      if (known.includes(trace)) return;
      this.all.value = [trace, ...known]
        .sort((a, b) => startOf(b) - startOf(a))
        .slice(0, MAX_TRACES);
      this.chosen.value = null;
    });
  }

  private fileUnder(cellId: string, trace: OpenTrace): void {
    this.cellIds.set(trace, cellId);
    const rival = this.latest.peek().get(cellId);
    if (rival === trace || (rival && startOf(rival) > startOf(trace))) return;
    this.latest.value = new Map(this.latest.peek()).set(cellId, trace);
  }
}
