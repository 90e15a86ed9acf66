import { isCodeCellModel, type ICellModel } from '@jupyterlab/cells';
import { PathExt } from '@jupyterlab/coreutils';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { IOutputModel } from '@jupyterlab/rendermime';
import { Signal } from '@lumino/signaling';
import { batch, computed, signal } from '@preact/signals';
import { outputsOf } from './lostOutputs';
import { cellHolding } from './places';
import { Runs } from './Runs';
import { MIME_TYPE, traceFromOutput, type OpenTrace } from './traces';

const MAX_TRACES = 30;

type Execution = { cell: { model: ICellModel }; success?: boolean };

const startOf = ({ feed }: OpenTrace) => feed.trace.peek()?.started ?? 0;

/** One notebook's traces, from its saved outputs and from its kernel. */
export class NotebookTraces {
  /** Newest first. */
  readonly all = signal<readonly OpenTrace[]>([]);
  /** Null follows the newest. */
  readonly chosen = signal<OpenTrace | null>(null);
  readonly current = computed(() => this.chosen.value ?? this.all.value[0] ?? null);
  /** Each cell's newest trace by cell id, for as long as it may still be true of the code. */
  private readonly latest = signal<ReadonlyMap<string, OpenTrace>>(new Map());
  private readonly cellIds = new WeakMap<OpenTrace, string>();
  /** One trace for each cell: its newest, unless the user has chosen an older one. */
  readonly marked = computed((): OpenTrace[] => {
    const chosen = this.chosen.value;
    const byCell = new Map(this.latest.value);
    if (chosen) byCell.set(this.cellIds.get(chosen) ?? '', chosen);
    return [...byCell.values()];
  });
  readonly name = signal('');
  private readonly runs: Runs;
  /** The traces that a cell's pending run will have overtaken, if it succeeds. */
  private readonly challenged = new WeakMap<ICellModel, OpenTrace[]>();

  constructor(readonly panel: NotebookPanel) {
    const { context } = panel;
    this.runs = new Runs(panel, (trace, cellId) => this.add(trace, cellId ?? ''));

    const { cells } = context.model;
    cells.changed.connect((_, { type, newValues }) => {
      if (type === 'remove') this.forgetDeletedCells();
      newValues.forEach(this.watch);
    }, this);
    [...cells].forEach(this.watch);
    NotebookActions.executionScheduled.connect(this.onScheduled, this);
    NotebookActions.executed.connect(this.onExecuted, this);

    const rename = () => (this.name.value = PathExt.basename(context.localPath));
    context.pathChanged.connect(rename, this);
    rename();
    panel.disposed.connect(() => [this, this.runs].forEach(Signal.clearData));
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
    const read = (output: IOutputModel, how: 'saved' | 'add' | 'set') => {
      const data = output.data[MIME_TYPE];
      if (data === undefined) return;
      const trace = traceFromOutput(data);
      if (how !== 'set' || !this.cellIds.has(trace)) this.add(trace, cell.id);
      this.runs.shown(trace, output, cell.id, how === 'saved');
    };
    for (const output of outputsOf(cell)) read(output, 'saved');
    cell.outputs.changed.connect((_, { type, newValues }) => {
      if (type === 'add' || type === 'set') for (const output of newValues) read(output, type);
      // A run that is still going on has called `clear_output`.
      else if (cell.outputs.length === 0) {
        this.unmark((trace) => this.isFrom(cell, trace) && !trace.feed.isLive);
      }
    }, this);
  };

  private onScheduled(_: unknown, { cell: { model } }: Execution): void {
    if (!isCodeCellModel(model) || ![...this.panel.context.model.cells].includes(model)) return;
    this.runs.evict(model.id);
    this.unmark((trace) => this.isFrom(model, trace));
    // A cure may lie in another cell than the trace, and `%gradtrace` explains another's error.
    // JupyterLab does not follow the edits of a cell that has lost its number.
    const isEdited = model.isDirty || model.executionCount === null;
    const isNew = isEdited || outputsOf(model).some(({ type }) => type === 'error');
    const pointsHere = ({ feed }: OpenTrace) =>
      feed.trace
        .peek()
        ?.findings.flatMap(({ culprit, related }) => [culprit, ...related])
        .some((place) => cellHolding(this.panel, place) === model);
    this.challenged.set(model, isNew ? this.marked.peek().filter(pointsHere) : []);
  }

  private onExecuted(_: unknown, { cell: { model }, success }: Execution): void {
    const challenged = this.challenged.get(model) ?? [];
    this.challenged.delete(model);
    if (success) this.unmark((trace) => challenged.includes(trace));
  }

  /** A second cell can display a trace, as `gradviz.last()` does. */
  private isFrom({ id }: ICellModel, trace: OpenTrace): boolean {
    return this.cellIds.get(trace) === id || trace.feed.trace.peek()?.cell_id === id;
  }

  private forgetDeletedCells(): void {
    const ids = new Set(['', ...[...this.panel.context.model.cells].map(({ id }) => id)]);
    this.unmark((trace) => !ids.has(this.cellIds.get(trace) ?? ''));
  }

  private unmark(isOutdated: (trace: OpenTrace) => boolean): void {
    const [latest, chosen] = [[...this.latest.peek()], this.chosen.peek()];
    const kept = latest.filter(([, trace]) => !isOutdated(trace));
    batch(() => {
      if (kept.length < latest.length) this.latest.value = new Map(kept);
      if (chosen && isOutdated(chosen)) this.chosen.value = null;
    });
  }

  /** `cellId` is empty for a trace that no cell shows. */
  private add(trace: OpenTrace, cellId: string): void {
    const known = this.all.peek();
    batch(() => {
      this.fileUnder(cellId, trace);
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
