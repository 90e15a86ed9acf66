import { useMemo } from 'preact/hooks';
import type { Layer, Measure } from '../../model/layers';

interface Props {
  layers: Layer[];
  measure: Measure;
  span: readonly number[];
}

/** One layer's curve, or the band that holds those of a module's layers. */
export function Sparkline({ layers, measure, span }: Props) {
  const [first = 0, last = 0] = [span[0], span.at(-1)];
  return useMemo(() => {
    const ranges = new Map<number, [low: number, high: number]>();
    const bad = new Set<number>();
    const isShare = measure === 'dead_share';
    let [least, most] = isShare ? [0, 1] : [Infinity, -Infinity];
    for (const { steps, readings } of layers.map(({ series }) => series[measure])) {
      steps.forEach((step, at) => {
        const reading = readings[at];
        if (reading === 'nonfinite') bad.add(step);
        if (typeof reading !== 'number') return;
        const value = isShare ? reading : Math.log10(Math.max(reading, 0));
        const [low, high] = ranges.get(step) ?? [value, value];
        ranges.set(step, [Math.min(low, value), Math.max(high, value)]);
        if (value > -Infinity) [least, most] = [Math.min(least, value), Math.max(most, value)];
      });
    }
    if (ranges.size + bad.size === 0) return null;
    // It spans a power of ten at least, so that noise does not look like a trend.
    const [middle, height] = [(least + most) / 2, Math.max(most - least, 1)];
    const x = (step: number) => ((100 * (step - first)) / Math.max(last - first, 1)).toFixed(1);
    const y = (value: number) =>
      value > -Infinity ? (5 - (10 * (value - middle)) / height).toFixed(1) : 11;
    const points = [...ranges].sort(([a], [b]) => a - b);
    const edge = (side: 0 | 1) => points.map(([step, ends]) => `${x(step)} ${y(ends[side])}`);
    const outline = layers.length > 1 ? [...edge(1), ...edge(0).reverse()] : edge(1);
    return (
      <svg class="gv-spark" viewBox="0 0 100 10" preserveAspectRatio="none" aria-hidden="true">
        {points.length > 0 && (
          <path
            class={layers.length > 1 ? 'gv-spark-band' : undefined}
            d={`M${outline.join('L')}${layers.length > 1 ? 'z' : 'h0'}`}
          />
        )}
        {bad.size > 0 && (
          <path class="gv-spark-bad" d={[...bad].map((step) => `M${x(step)} 1h0`).join('')} />
        )}
      </svg>
    );
  }, [layers, measure, first, last]);
}
