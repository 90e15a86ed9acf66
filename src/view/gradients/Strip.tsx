import { interpolateViridis } from 'd3-scale-chromatic';
import { useLayoutEffect, useMemo, useRef } from 'preact/hooks';
import { isPositive, SPECIAL_WORDS, specialRuns, type Reading } from './readings';

const PIXELS = 720;

interface Props {
  readings: Reading[];
  /** Where each column starts, and the last ends, from 0 to 1. */
  edges: number[];
  /** The powers of ten at the ends of the colour scale. */
  low: number;
  high: number;
}

/** A row of the heat map, stretched by CSS. Special readings are patterns laid over it. */
export function Strip({ readings, edges, low, high }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  useLayoutEffect(() => {
    const context = canvas.current?.getContext('2d');
    if (!context) return;
    context.clearRect(0, 0, PIXELS, 1);
    const pixel = (column: number) => Math.round((edges[column] ?? 1) * PIXELS);
    readings.forEach((reading, index) => {
      if (!isPositive(reading)) return;
      context.fillStyle = interpolateViridis((Math.log10(reading) - low) / (high - low));
      context.fillRect(pixel(index), 0, pixel(index + 1) - pixel(index), 1);
    });
  }, [readings, edges, low, high]);

  const runs = useMemo(() => specialRuns(readings, edges.length - 1), [readings, edges]);
  const kinds = [...new Set(runs.map(({ kind }) => SPECIAL_WORDS[kind]))];
  const percent = (column: number) => 100 * (edges[column] ?? 1);
  return (
    <div
      class="gv-strip"
      role="img"
      aria-label={kinds.length ? `has ${kinds.join(', ')}` : 'all finite'}
    >
      <canvas ref={canvas} width={PIXELS} height={1} />
      {runs.map(({ kind, start, length }) => (
        <span
          class={`gv-cell-${kind}`}
          style={{
            right: `${100 - percent(start + length)}%`,
            width: `${percent(start + length) - percent(start)}%`,
          }}
        />
      ))}
    </div>
  );
}
