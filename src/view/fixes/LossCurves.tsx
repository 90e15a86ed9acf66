import type { Losses } from '../../model/fixes';
import { formatNumber } from '../format';

/** Both runs' losses on one scale, as a sparkline. */
export function LossCurves({ before, after }: { before: Losses; after: Losses }) {
  const all = [...before, ...after];
  const losses = all.map(([, loss]) => loss);
  const [low, high] = [Math.min(...losses), Math.max(...losses)];
  const steps = Math.max(...all.map(([step]) => step));
  if (after.length < 3 || !(high > low && steps > 0)) return null;
  // The first point is repeated so that a run of one step shows as a dot.
  const points = (run: Losses) =>
    [...run.slice(0, 1), ...run]
      .map(([step, loss]) => `${step / steps},${(high - loss) / (high - low)}`)
      .join(' ');
  return (
    <figure class="gv-curves">
      <div class="gv-curves-scale" aria-hidden="true">
        <span>{formatNumber(high)}</span>
        <span>{formatNumber(low)}</span>
      </div>
      <svg viewBox="0 0 1 1" preserveAspectRatio="none" role="img" aria-label="Loss by step">
        <polyline class="gv-curve-before" points={points(before)} />
        <polyline class="gv-curve-after" points={points(after)} />
      </svg>
      <figcaption>
        Loss by step, <span class="gv-curve-before">without</span> and{' '}
        <span class="gv-curve-after">with</span> the fix
      </figcaption>
    </figure>
  );
}
