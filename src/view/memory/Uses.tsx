import { bytesOf, USES, type Use } from '../../model/memory';
import type { MemoryRow } from '../../model/trace';
import { formatBytes } from '../format';

export const USE_NAMES: Record<Use, string> = {
  parameters: 'Parameters',
  gradients: 'Gradients',
  optimizer: 'Optimizer state',
  saved: 'Saved for backward',
  other: 'Data, results, buffers',
};

export function inWords(row: MemoryRow): string {
  const held = USES.filter((use) => row[use] > 0);
  return held.map((use) => `${USE_NAMES[use]} ${formatBytes(row[use])}`).join(' · ');
}

/** A row's bytes as a share of `whole`, in the colours of their uses. */
export function Bar({ row, only, whole }: { row: MemoryRow; only: Use | null; whole: number }) {
  return (
    <span class="gv-uses-bar" role="img" aria-label={inWords(row)} title={inWords(row)}>
      {(only ? [only] : USES).map(
        (use) =>
          row[use] > 0 && (
            <span class={`gv-use-${use}`} style={{ width: `${(100 * row[use]) / whole}%` }} />
          ),
      )}
    </span>
  );
}

interface Props {
  total: MemoryRow;
  only: Use | null;
  onChoose: (only: Use | null) => void;
}

/** The legend, in which each use is also a filter. */
export function Uses({ total, only, onChoose }: Props) {
  return (
    <div class="gv-uses" role="group" aria-label="Uses">
      <Bar row={total} only={null} whole={bytesOf(total, null)} />
      {USES.map((use) => (
        <button
          type="button"
          aria-pressed={use === only}
          disabled={total[use] === 0}
          title={use === only ? 'Show all uses' : 'Show only this below'}
          onClick={() => onChoose(use === only ? null : use)}
        >
          <i class={`gv-use-${use}`} />
          <span>{USE_NAMES[use]}</span> <b>{total[use] ? formatBytes(total[use]) : 'none'}</b>
        </button>
      ))}
    </div>
  );
}
