// How uPlot is to draw a chart of readings by step.
import uPlot from 'uplot';
import type { Reading, Series } from '../../model/layers';
import { formatNumber } from '../format';
import { decades, isPositive } from './readings';

const FONT = '11px system-ui, sans-serif';
/** The same in every chart, so that the steps of those in a stack line up. */
export const MARGINS = { left: 50, right: 4, top: 8, bottom: 20 };
const MARK_SPACING = 9;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) =>
  [1, 2, 5].map((n) => n * 10 ** power),
);

/** The name of a colour in theme.css, without its `--gv-`. */
export type Tone = 'accent' | 'success' | 'warning' | 'error' | 'muted' | 'text';

export interface Mark {
  step: number;
  tone: Tone;
}

/** The step axis that all charts share. */
export interface Axis {
  /** Its first and last are the ends of the axis. */
  span: readonly number[];
  /** Dashed lines, as at the steps of findings. */
  marks?: readonly Mark[];
  /** The step that the readouts are of. */
  pointed?: number | null;
  onPoint?: (step: number | null) => void;
  onPin?: (step: number) => void;
}

/** Each line has steps of its own. Later ones are drawn in front. */
export interface Line extends Series {
  tone?: Tone;
  dashed?: boolean;
}

export interface Chart extends Axis {
  lines: readonly Line[];
  scale: 'linear' | 'log' | 'count' | 'share';
  spikes?: readonly number[];
}

export function optionsFor(element: HTMLElement, latest: { current: Chart }) {
  const { scale, lines } = latest.current;
  const readings = () => latest.current.lines.flatMap((line) => line.readings);
  const colour = (name: string) => () => getComputedStyle(element).getPropertyValue(`--gv-${name}`);
  const axis = {
    font: FONT,
    stroke: colour('muted'),
    grid: { stroke: colour('faint'), width: 1 },
    ticks: { show: false },
    gap: 5,
  };
  // Readings span too many decades for uPlot's own log scale, so exponents are plotted.
  const exponentRange = (): [number, number] => decades([readings()]) ?? [-1, 0];
  const yScales: Record<Chart['scale'], uPlot.Scale> = {
    // With nothing finite to plot, uPlot would drop the axis and the room for it.
    linear: {
      range: ({ data }, low, high) =>
        hasPoints(data) ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1],
    },
    log: {
      range: () => {
        const [low, high] = exponentRange();
        // Zeros get a row of their own below the scale.
        return [readings().includes(0) ? low - (high - low) / 4 : low, high];
      },
    },
    share: { range: [0, 1] },
    count: { range: (_, __, most) => [0, Math.max(most, 1)] },
  };
  const tick = (value: number) => {
    if (scale === 'share') return `${Math.round(100 * value)}%`;
    if (scale !== 'log') return formatNumber(value, 4);
    return value < exponentRange()[0] ? '' : formatNumber(10 ** value);
  };
  return {
    padding: [MARGINS.top, MARGINS.right, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: () => stepRange(latest.current.span) },
      y: yScales[scale],
    },
    axes: [
      { ...axis, size: MARGINS.bottom, gap: 3, incrs: WHOLE_STEPS, grid: { show: false } },
      {
        ...axis,
        size: MARGINS.left,
        space: 18,
        values: ({ data }, splits) => splits.map((split) => (hasPoints(data) ? tick(split) : '')),
        ...((scale === 'log' || scale === 'count') && { incrs: WHOLE_STEPS }),
      },
    ],
    series: [
      {},
      ...lines.map(({ tone = 'accent', dashed }): uPlot.Series => ({
        stroke: colour(tone),
        width: 1.5,
        dash: dashed ? [5, 4].map((length) => length * uPlot.pxRatio) : undefined,
        points: {
          size: 4,
          fill: colour(tone),
          filter: ({ data }, line, all) => (all ? null : isolated(data[line])),
        },
      })),
    ],
    hooks: {
      drawAxes: [
        (plot) => latest.current.marks?.forEach((e) => markStep(plot, e.step, colour(e.tone)())),
      ],
      draw: [(plot) => drawSigns(plot, latest.current, (tone) => colour(tone)())],
    },
  } satisfies Omit<uPlot.Options, 'width' | 'height'>;
}

/** Keeps the first and last points clear of the axis's labels and the edge. */
export function stepRange(steps: readonly number[]): [number, number] {
  const low = steps[0] ?? 0;
  const high = Math.max(steps.at(-1) ?? 0, low + 1);
  const room = (high - low) * 0.03;
  return [low - room, high + room];
}

function hasPoints([, ...lines]: uPlot.AlignedData): boolean {
  return lines.some((line) => line.some((value) => value !== null));
}

/** A reading between two gaps has no line, so it needs a dot. */
function isolated(line: ArrayLike<number | null | undefined> = []): number[] {
  // A line passes over the steps that only others have, which are undefined.
  const own = Array.from(line, (_, index) => index).filter((index) => line[index] !== undefined);
  const drawn = (at: number) => typeof line[own[at] ?? -1] === 'number';
  return own.filter((_, at) => drawn(at) && !drawn(at - 1) && !drawn(at + 1));
}

function markStep(plot: uPlot, step: number, colour: string) {
  const { ctx, bbox } = plot;
  const x = plot.valToPos(step, 'x', true);
  if (!(x >= bbox.left && x <= bbox.left + bbox.width)) return;
  ctx.save();
  ctx.strokeStyle = colour;
  ctx.lineWidth = uPlot.pxRatio;
  ctx.setLineDash([3 * uPlot.pxRatio, 3 * uPlot.pxRatio]);
  ctx.beginPath();
  ctx.moveTo(x, bbox.top);
  ctx.lineTo(x, bbox.top + bbox.height);
  ctx.stroke();
  ctx.restore();
}

/** Spikes, NaN and Inf go along the top. On a log scale, zeros are rings along the bottom. */
function drawSigns(plot: uPlot, chart: Chart, colour: (tone: Tone) => string) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.font = `bold ${11 * uPlot.pxRatio}px system-ui, sans-serif`;
  ctx.textAlign = 'center';
  ctx.textBaseline = 'middle';
  const draw = (sign: string, tone: Tone, y: number, steps: readonly number[]) => {
    let free = -Infinity;
    ctx.fillStyle = colour(tone);
    for (const x of steps.map((step) => plot.valToPos(step, 'x', true))) {
      if (x < free) continue;
      ctx.fillText(sign, x, y);
      // In a long run they would smear into a bar.
      free = x + MARK_SPACING * uPlot.pxRatio;
    }
  };
  draw('▼', 'warning', bbox.top - 2 * uPlot.pxRatio, chart.spikes ?? []);
  for (const { steps, readings } of chart.lines) {
    const where = (reading: Reading) => steps.filter((_, index) => readings[index] === reading);
    draw('✕', 'error', bbox.top, where('nonfinite'));
    if (chart.scale === 'log' && readings.includes(0)) {
      const y = bbox.top + bbox.height - 4 * uPlot.pxRatio;
      draw('○', 'text', y, where(0));
      ctx.fillText('0', bbox.left - 9 * uPlot.pxRatio, y);
    }
  }
  ctx.restore();
}

export function dataFor({ lines, scale }: Chart): uPlot.AlignedData {
  const plotted = (reading: Reading | undefined) => {
    if (scale === 'log') return isPositive(reading) ? Math.log10(reading) : null;
    return typeof reading === 'number' ? reading : null;
  };
  const tables = lines.map(({ steps, readings }): uPlot.AlignedData => [
    [...steps],
    steps.map((_, index) => plotted(readings[index])),
  ]);
  return tables.length > 0 ? uPlot.join(tables) : [[]];
}
