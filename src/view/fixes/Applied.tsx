import type { Applying, Rerun } from '../../model/fixes';
import { holderName } from '../../model/edits';
import type { Finding, Place } from '../../model/trace';
import { useHost } from '../host';
import { Prose } from '../parts/Prose';
import { Callout } from './Callout';

const LIST = new Intl.ListFormat('en-GB');

export function Applied({ status, finding }: { status: Applying; finding: Finding }) {
  if (status.state === 'idle') return null;
  if (status.state === 'refused') {
    return (
      <Callout icon="warning" label="Apply" title="Not applied">
        <p>
          <Prose text={status.reason} />
        </p>
        {status.rerun && <WhatToRun rerun={status.rerun} finding={finding} />}
      </Callout>
    );
  }
  const { rerun, problem } = status;
  return (
    <Callout
      icon="ok"
      label="Apply"
      title={`Applied to ${LIST.format(rerun.edited.map(holderName))}`}
    >
      <WhatToRun rerun={rerun} finding={finding} />
      {problem && (
        <p class="gv-bad" role="alert">
          {problem}
        </p>
      )}
    </Callout>
  );
}

function WhatToRun({ rerun: { edited, runAgain }, finding }: { rerun: Rerun; finding: Finding }) {
  const files = edited.filter(({ file }) => file !== null).map(holderName);
  if (files.length > 0) {
    return (
      <p>
        Save {LIST.format(files)}, then restart the kernel and run the cells again: Python keeps the
        code that it has imported.
      </p>
    );
  }
  return (
    <p>
      Run <CellLinks cells={runAgain} /> again
      {runAgain.length > 1
        ? ', in that order: objects keep the code that they were made with.'
        : '.'}
      {finding.phase !== null &&
        ' If bad values reached the weights, first run the cell that creates the model.'}
    </p>
  );
}

function CellLinks({ cells }: { cells: Place[] }) {
  const { goTo } = useHost();
  const parts = LIST.formatToParts(cells.map((_, index) => String(index)));
  return (
    <>
      {parts.map(({ type, value }) => {
        const cell = type === 'element' && cells[Number(value)];
        if (!cell) return value;
        return (
          <button type="button" class="gv-link" onClick={() => goTo?.(cell)}>
            {cell.cell === null ? `“${cell.source.slice(0, 24)}…”` : holderName(cell)}
          </button>
        );
      })}
    </>
  );
}
