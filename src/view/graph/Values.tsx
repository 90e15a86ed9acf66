import type { TensorSummary } from '../../model/trace';
import { counted, formatNumber, formatShape } from '../format';

/** What a deep trace kept of a node's tensor, and how to get the tensor itself. */
export function Values({ summary, step }: { summary: TensorSummary; step: number }) {
  const { key, low, high, counts, nan, inf, bad, calls } = summary;
  const most = Math.max(...counts);
  const range =
    low === null || high === null
      ? null
      : [...new Set([low, high])].map((each) => formatNumber(each)).join(' to ');
  const kinds = [nan > 0 && `${nan} NaN`, inf > 0 && `${inf} Inf`].filter(Boolean).join(' and ');
  const where = bad.filter((index) => index.length > 0).map((index) => `[${index.join(', ')}]`);
  const which = bad.length > 0 ? 'first to go bad' : 'last';
  return (
    <div class="gv-values" role="group" aria-label="Values">
      <p>
        In step {step}, {formatShape(summary.shape)}
        {calls > 1 && `, the ${which} of ${counted(calls, 'call')} here`}
        {range && `: ${range}`}
      </p>
      {counts.length > 1 && (
        <div class="gv-histogram" role="img" aria-label={`Histogram from ${range ?? ''}`}>
          {counts.map((count) => (
            <span
              title={counted(count, 'element')}
              style={{ height: count ? `max(1px, ${(100 * count) / most}%)` : 0 }}
            />
          ))}
        </div>
      )}
      {kinds && (
        <p class="gv-bad">
          {kinds}
          {where.length > 0 && ` at ${where.join(', ')}`}
          {nan + inf > bad.length && ', …'}
        </p>
      )}
      <code class="gv-source">gradviz.last().recording[{JSON.stringify(key)}]</code>
    </div>
  );
}
