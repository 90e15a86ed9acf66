// Which cells must run again before the kernel has the code that the notebook shows.
import { isCodeCellModel, type ICellModel, type ICodeCellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { cellsToRunAgain, placeOf } from '../../model/edits';
import type { Place } from '../../model/trace';

export function toRunAgain(
  panel: NotebookPanel,
  edited: (ICellModel | undefined)[],
  tracedId: string | null,
): Place[] {
  const cells = [...panel.context.model.cells].filter(isCodeCellModel);
  const sources = cells.map(({ sharedModel }) => sharedModel.getSource());
  const indexes = cells.flatMap((cell, index) => (edited.includes(cell) ? [index] : []));
  const shownIn = cells.findIndex(({ id }) => id === tracedId);
  const traced = shownIn < 0 ? lastToFail(cells) : shownIn;
  return cellsToRunAgain(sources, indexes, traced).map((index) => {
    const { id, sharedModel, executionCount: cell } = cells[index] as ICodeCellModel;
    const original = sharedModel.getSource();
    return placeOf({ file: null, cell, cell_id: id, start: 1, original });
  });
}

function lastToFail(cells: ICodeCellModel[]): number {
  const counts = cells.map(({ sharedModel, executionCount }) =>
    sharedModel.outputs.some(({ output_type }) => output_type === 'error')
      ? (executionCount ?? 0)
      : 0,
  );
  return counts.some(Boolean) ? counts.indexOf(Math.max(...counts)) : -1;
}
