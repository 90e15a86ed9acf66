import type { DocumentRegistry } from '@jupyterlab/docregistry';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { IOutputModel } from '@jupyterlab/rendermime';
import type { Kernel, KernelMessage } from '@jupyterlab/services';
import { isStreamMessage, UNFINISHED, type Ending, type StreamMessage } from '../model/feed';
import { isRecord } from '../model/parse';
import { adoptRun, cellOf, display, endingOf, lastSeen, putInOutputs } from './lostOutputs';
import { rememberStarter, starterOf } from './starters';
import { askKernel } from './traceCell';
import { MIME_TYPE, traceWithId, type OpenTrace } from './traces';

const ENDINGS: Partial<Record<Kernel.Status, Ending>> = {
  restarting: 'Kernel restarted',
  autorestarting: 'Kernel died',
  terminating: 'Kernel stopped',
  dead: 'Kernel stopped',
};

interface Run {
  trace: OpenTrace;
  /** The id of the cell to which its output returns after `clear_output`. */
  home?: string;
  ending?: Ending;
}

/** Follows the runs that one notebook started, and sees to it that its file tells how they ended. */
export class Runs {
  /** By trace id, until an output holds the result. */
  private readonly open = new Map<string, Run>();
  private readonly othersRuns = new Set<string>();
  /** Keeps a whole trace alive until the output that shows it arrives. */
  private announced: OpenTrace | null = null;

  constructor(
    private readonly panel: NotebookPanel,
    private readonly onRun: (trace: OpenTrace, cellId: string | null) => void,
  ) {
    // The session context outlives restarts and changes of kernel, so these connect once.
    const { sessionContext, context } = panel;
    sessionContext.iopubMessage.connect(this.onMessage, this);
    sessionContext.statusChanged.connect(this.onStatus, this);
    sessionContext.kernelChanged.connect(this.onKernelChanged, this);
    context.saveState.connect(this.onSave, this);
  }

  /** Takes note of an output. One that is `saved` came with its cell, and not from the kernel. */
  shown(trace: OpenTrace, output: IOutputModel, cellId: string, saved: boolean): void {
    const { feed } = trace;
    const data = output.data[MIME_TYPE];
    if (!isRecord(data) || typeof data.id !== 'string') return;
    const ending = endingOf(output);
    if (ending) return feed.stall(ending);
    if (data.status !== 'running') return void this.open.delete(data.id);
    const run = this.open.get(data.id) ?? { trace };
    this.open.set(data.id, run);
    if (cellId === data.cell_id) run.home = cellId;
    if (!saved) return;
    if (!feed.isLive) feed.stall(UNFINISHED);
    void this.inquire(data.id, run);
  }

  /** The cell is to run again, so its earlier runs have no place in it. */
  evict(cellId: string): void {
    for (const run of this.open.values()) if (run.home === cellId) run.home = undefined;
  }

  /** A run that goes on makes itself heard. Of any other, only its own kernel knows. */
  private async inquire(id: string, run: Run): Promise<void> {
    await this.panel.sessionContext.ready;
    const question = `resend_result(${JSON.stringify(id)})`;
    const isKnown = await askKernel(this.panel, question).catch(() => null);
    if (isKnown === false) run.trace.feed.stall('Kernel gone');
  }

  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    const { header, parent_header: request, content } = message;
    if (!('data' in content) || !isRecord(content.data)) return;
    const { data } = content;
    const us = this.panel.sessionContext.session?.kernel?.clientId;
    if (header.msg_type === 'update_display_data' && isRecord(data[MIME_TYPE])) {
      const { id } = data[MIME_TYPE];
      putInOutputs(this.panel, id, () => display(data), this.open.get(id as string)?.home);
    } else if (header.msg_type === 'comm_msg' && isStreamMessage(data.content)) {
      this.receive(data.content, 'session' in request && request.session === us);
    } else if (header.msg_type === 'comm_open' && isRecord(data.state) && 'assets' in data.state) {
      // A trace that has ended is not streamed, but its widget has all that its output leaves out.
      const { trace } = data.state;
      if (!isRecord(trace) || typeof trace.id !== 'string' || trace.status === 'running') return;
      this.announced = traceWithId(trace.id);
      this.announced.feed.loadWhole(trace);
    }
  }

  private receive(message: StreamMessage, askedHere: boolean): void {
    const { id, seq } = message;
    const trace = traceWithId(id);
    const findingsBefore = trace.feed.trace.peek()?.findings.length ?? 0;
    trace.feed.receive(message);
    const data = trace.feed.trace.peek();
    if (!data || this.othersRuns.has(id)) return;

    const { path } = this.panel.context;
    let run = this.open.get(id);
    if (!run) {
      if (message.gradviz !== 'snapshot') return;
      const starter = () => starterOf(id) ?? (cellOf(this.panel, data.cell_id) && path);
      if (!askedHere && (seq === 0 || starter() !== path)) return void this.othersRuns.add(id);
      this.open.set(id, (run = { trace }));
      this.onRun(trace, data.cell_id);
      if (seq > 0) adoptRun(this.panel, data);
    }
    if (askedHere && message.gradviz === 'snapshot') rememberStarter(id, path);
    // A kernel that is being restarted gets a few last words in.
    if (run.ending) trace.feed.stall(run.ending);
    if (data.status === 'running') {
      if (data.findings.length !== findingsBefore) this.keep(run);
    } else if (!run.home) {
      // The kernel updates only the display that it made for a traced cell.
      this.keep(run);
      this.open.delete(id);
    }
  }

  /** Writes a run into its cell. While it goes on, only a finding undoes a `clear_output`. */
  private keep({ trace: { feed }, home, ending }: Run): void {
    const data = feed.trace.peek();
    if (!data || !feed.hasStreamed) return;
    const returns = ending !== undefined || data.findings.length > 0;
    putInOutputs(this.panel, data.id, () => lastSeen(data, ending), returns ? home : undefined);
  }

  private onSave(_: unknown, state: DocumentRegistry.SaveState): void {
    if (state !== 'started') return;
    for (const run of [...this.open.values()]) if (!run.ending) this.keep(run);
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    const ending = ENDINGS[status];
    // A kernel that died is first announced as restarting, and a moment later as autorestarting.
    if (status === 'restarting') queueMicrotask(() => this.end('Kernel restarted'));
    else if (ending) this.end(ending);
  }

  private onKernelChanged(_: unknown, change: { oldValue: unknown; newValue: unknown }): void {
    if (change.oldValue && change.oldValue !== change.newValue) this.end('Kernel stopped');
  }

  private end(ending: Ending): void {
    if (this.panel.isDisposed) return;
    for (const run of [...this.open.values()]) {
      const { feed } = run.trace;
      if (run.ending) continue;
      if (feed.trace.peek()?.status === 'running') run.ending = ending;
      feed.stall(feed.hasStreamed ? ending : 'Kernel gone');
      this.keep(run);
    }
  }
}
