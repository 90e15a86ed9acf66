// JupyterLab routes a cell's output through the request that this page sent, and updates only a
// display that is still there. A reload loses the first, and `clear_output` the second.
import { isCodeCellModel, type ICodeCellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { isRecord } from '../model/parse';
import type { TraceData } from '../model/trace';
import { MIME_TYPE } from './traces';

function cellOf(panel: NotebookPanel, id: unknown): ICodeCellModel | undefined {
  return [...panel.context.model.cells].filter(isCodeCellModel).find((cell) => cell.id === id);
}

function displayOf({ outputs }: ICodeCellModel, id: unknown) {
  for (let index = 0; index < outputs.length; index++) {
    const trace = outputs.get(index).data[MIME_TYPE];
    if (isRecord(trace) && trace.id === id) return { index, status: trace.status };
  }
  return null;
}

const display = (data: object) => ({ output_type: 'display_data', data, metadata: {} }) as never;

/** Gives a run whose start this page missed an output, which then follows the stream. */
export function adoptRun(panel: NotebookPanel, trace: TraceData): void {
  const { format, id, status, started, cell: count, cell_id } = trace;
  const cell = cellOf(panel, cell_id);
  if (!cell || status !== 'running' || displayOf(cell, id)) return;
  // What the file held is from an earlier run, which this one had cleared.
  cell.outputs.clear();
  cell.executionCount = count;
  cell.outputs.add(
    display({
      'text/plain': 'gradviz: still running',
      [MIME_TYPE]: { format, id, status, started, cell: count, cell_id },
    }),
  );
}

/** Puts a display's last update into its cell, if JupyterLab has not. `ours` if this page ran it. */
export function deliverResult(
  panel: NotebookPanel,
  forms: Record<string, unknown>,
  ours: boolean,
): void {
  const trace = forms[MIME_TYPE];
  const cell = isRecord(trace) && cellOf(panel, trace.cell_id);
  if (!cell) return;
  const shown = displayOf(cell, trace.id);
  if (shown?.status === 'running') cell.outputs.set(shown.index, display(forms));
  else if (!shown && ours) cell.outputs.add(display(forms));
}
