// JupyterLab routes a cell's output through the request that this page sent, and updates only a
// display that is still there. A reload loses the first, `clear_output` the second, and a dead
// kernel sends no update at all. So the page writes these outputs itself.
import { isCodeCellModel, type ICodeCellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { IOutputModel } from '@jupyterlab/rendermime';
import { isEnding, type Ending } from '../model/feed';
import { isRecord } from '../model/parse';
import { slimmed } from '../model/slim';
import type { TraceData } from '../model/trace';
import { counted } from '../view/format';
import { MIME_TYPE } from './traces';

const cellsOf = (panel: NotebookPanel) => [...panel.context.model.cells].filter(isCodeCellModel);

export function cellOf(panel: NotebookPanel, id: unknown): ICodeCellModel | undefined {
  return cellsOf(panel).find((cell) => cell.id === id);
}

export function outputsOf({ outputs }: ICodeCellModel): IOutputModel[] {
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index));
}

function displaysOf(panel: NotebookPanel, id: unknown) {
  return cellsOf(panel).flatMap((cell) =>
    outputsOf(cell).flatMap(({ data: { [MIME_TYPE]: trace } }, index) =>
      isRecord(trace) && trace.id === id ? { cell, index, status: trace.status } : [],
    ),
  );
}

/** Replaces each display of the trace that shows it running. With none at all, the cell `home` gets one. */
export function putInOutputs(
  panel: NotebookPanel,
  id: unknown,
  makeOutput: () => object,
  home?: string,
): void {
  const displays = displaysOf(panel, id);
  if (displays.length === 0) cellOf(panel, home)?.outputs.add(makeOutput() as never);
  for (const { cell, index, status } of displays) {
    if (status === 'running') cell.outputs.set(index, makeOutput() as never);
  }
}

export function display(data: object, metadata = {}) {
  return { output_type: 'display_data', data, metadata };
}

/** What the stream has told of a run. How it ended, which no kernel could say, is in the metadata. */
export function lastSeen(trace: TraceData, ending?: Ending) {
  const state = trace.status === 'running' ? 'still running when this was saved' : trace.status;
  const text = [
    ...trace.findings.map(({ severity, kind, title }) => `${severity}[${kind}]: ${title}`),
    `gradviz: ${ending?.toLowerCase() ?? state}; last seen after ${counted(trace.steps, 'step')}`,
  ];
  const data = { 'text/plain': text.join('\n'), [MIME_TYPE]: slimmed(trace) };
  return display(data, ending && { [MIME_TYPE]: { ending } });
}

export function endingOf({ metadata: { [MIME_TYPE]: about } }: IOutputModel): Ending | undefined {
  return isRecord(about) && isEnding(about.ending) ? about.ending : undefined;
}

/** Gives a run whose start this page missed an output, which then follows the stream. */
export function adoptRun(panel: NotebookPanel, trace: TraceData): void {
  const cell = cellOf(panel, trace.cell_id);
  if (!cell || trace.status !== 'running' || displaysOf(panel, trace.id).length > 0) return;
  // What the file held is from an earlier run, which this one had cleared.
  cell.outputs.clear();
  cell.executionCount = trace.cell;
  cell.outputs.add(lastSeen(trace) as never);
}
