import { isCodeCellModel, type ICellModel, type ICodeCellModel } from '@jupyterlab/cells';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import { signal } from '@preact/signals';
import { holderName, placeOf } from '../../model/edits';
import type { Rerunning, Step } from '../../model/fixes';
import type { Finding, Fix } from '../../model/trace';
import { callGradviz, tracesEveryCell } from '../traceCell';

const TARGET = 'gradviz.rerun';

/** As gradviz/notebook/rerun/plan.py sends it. */
interface Reply {
  restart: string | null;
  steps: {
    why: string;
    cell: string | null;
    modules: string[];
    is_optional: boolean;
    is_traced: boolean;
  }[];
}

export interface Question {
  panel: NotebookPanel | null;
  trace: string;
  finding: Finding;
  fix: Fix;
  /** The text that each cell has with the fix, applied or not. */
  edited: Map<ICellModel, string>;
}

/** Asks the kernel what has to run again for one fix to take effect, and runs it. */
export class Rerunner {
  readonly status = signal<Rerunning>({ state: 'idle' });
  private panel: NotebookPanel | null = null;
  private turn = 0;

  ask({ panel, trace, finding, fix, edited }: Question): void {
    const turn = ++this.turn;
    const kernel = (this.panel = panel)?.sessionContext.session?.kernel;
    this.status.value = { state: kernel?.handleComms ? 'asking' : 'unknown' };
    if (!panel || !kernel?.handleComms) return;
    const models = [...panel.context.model.cells].filter(isCodeCellModel);
    const cells = models.map((cell) => ({
      id: cell.id,
      text: edited.get(cell) ?? cell.sharedModel.getSource(),
      count: cell.executionCount,
      is_edited: edited.has(cell),
    }));
    const answer = (status: Rerunning) => {
      if (turn === this.turn && this.status.peek().state === 'asking') this.status.value = status;
    };
    const comm = kernel.createComm(TARGET);
    comm.onClose = () => answer({ state: 'unknown' });
    comm.onMsg = ({ content }) => {
      const { restart, steps } = content.data as unknown as Reply;
      answer({ state: 'planned', restart, steps: steps.map((step) => stepOf(step, models)) });
    };
    comm.open({ trace, finding: finding.id, fix: fix as never, cells });
  }

  forget(): void {
    this.turn++;
    this.status.value = { state: 'idle' };
  }

  /** `prepare` makes the edits first, and says whether it did. */
  async run(steps: Step[], prepare: () => Promise<boolean>): Promise<void> {
    const [status, { panel, turn }] = [this.status.peek(), this];
    if (status.state !== 'planned' || !panel) return;
    this.status.value = { state: 'running', name: 'the edit' };
    if (!(await prepare())) return;
    const isWatching = await tracesEveryCell(panel);
    if (status.restart !== null) {
      this.status.value = { state: 'running', name: 'a restart' };
      await panel.sessionContext.restartKernel();
      await callGradviz(panel, `trace_every_cell(${isWatching ? 'True' : 'False'})`);
    }
    for (const step of steps) {
      if (turn !== this.turn) return;
      this.status.value = { state: 'running', name: step.name };
      if (!(await runStep(panel, step, isWatching).catch(() => false))) {
        this.status.value = { state: 'stopped', name: step.name };
        return;
      }
    }
    this.status.value = { state: 'done' };
  }
}

function stepOf(step: Reply['steps'][number], cells: ICodeCellModel[]): Step {
  const { why, modules, is_optional: optional, is_traced: traced } = step;
  const cell = cells.find(({ id }) => id === step.cell);
  if (!cell) return { name: `Reload ${modules.join(', ')}`, why, modules, optional, traced };
  const original = cell.sharedModel.getSource();
  const place = placeOf({
    file: null,
    cell: cell.executionCount,
    cell_id: cell.id,
    start: 1,
    original,
  });
  const name = place.cell === null ? `“${place.source.slice(0, 24)}…”` : holderName(place);
  return { name, why, place, modules, optional, traced };
}

async function runStep(panel: NotebookPanel, step: Step, isWatching: boolean): Promise<boolean> {
  if (!step.place) return callGradviz(panel, `reload_modules(${JSON.stringify(step.modules)})`);
  const cell = panel.content.widgets.find(({ model }) => model.id === step.place?.cell_id);
  if (!cell) return false;
  // So that the result is checked, also where the cell has no magic.
  if (step.traced && !isWatching && !(await callGradviz(panel, 'trace_next_cell()'))) return false;
  return NotebookActions.runCells(panel.content, [cell], panel.sessionContext);
}
