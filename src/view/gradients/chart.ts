// How uPlot is to draw a chart of readings by step.
import uPlot from 'uplot';
import { formatNumber } from '../format';
import { decades, isPositive, type Reading } from './readings';

export const HEIGHT = 112;
const FONT = '11px system-ui, sans-serif';
const LEAST_AXIS_WIDTH = 46;
const MARK_SPACING = 9;
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) =>
  [1, 2, 5].map((n) => n * 10 ** power),
);

/** The step axis that all charts share. */
export interface Axis {
  /** Every step of the run, of which a chart may plot a part. */
  span: readonly number[];
  /** The step in which the chosen finding first appeared. */
  marked?: number;
  onPoint: (step: number | null) => void;
}

export interface Chart extends Axis {
  steps: number[];
  /** The line in front. */
  main: readonly Reading[];
  /** Faint lines for comparison. */
  others?: readonly (readonly Reading[])[];
  scale: 'linear' | 'log' | 'count';
}

export function optionsFor(element: HTMLElement, latest: { current: Chart }): uPlot.Options {
  const { scale, others = [] } = latest.current;
  const colour = (name: string) => () => getComputedStyle(element).getPropertyValue(`--gv-${name}`);
  const axis = {
    font: FONT,
    stroke: colour('muted'),
    grid: { stroke: colour('faint'), width: 1 },
    ticks: { show: false },
    gap: 5,
  };
  // Readings span too many decades for uPlot's own log scale, so exponents are plotted.
  const exponentRange = (): [number, number] =>
    decades([latest.current.main, ...(latest.current.others ?? [])]) ?? [-1, 0];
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
        return [latest.current.main.includes(0) ? low - (high - low) / 4 : low, high];
      },
    },
    count: { range: (_, __, most) => [0, Math.max(most, 1)] },
  };
  const tick = (value: number) => {
    if (scale !== 'log') return formatNumber(value, 5);
    return value < exponentRange()[0] ? '' : formatNumber(10 ** value);
  };
  return {
    width: element.clientWidth,
    height: HEIGHT,
    padding: [8, 4, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: {
      x: { time: false, range: () => stepRange(latest.current.span) },
      y: yScales[scale],
    },
    axes: [
      { ...axis, size: 22, incrs: WHOLE_STEPS, grid: { show: false } },
      {
        ...axis,
        size: (_, labels: string[] | null) =>
          Math.max(LEAST_AXIS_WIDTH, ...(labels ?? []).map(({ length }) => 7 * length + 5)),
        space: 22,
        values: ({ data }, splits) => splits.map((split) => (hasPoints(data) ? tick(split) : '')),
        ...(scale !== 'linear' && { incrs: WHOLE_STEPS }),
      },
    ],
    series: [
      {},
      ...others.map((_, index) => ({
        stroke: colour('line'),
        width: 1,
        points: {
          show: false,
          size: 4,
          fill: colour('line'),
          filter: ({ data }: uPlot) => isolated(data[index + 1]),
        },
      })),
      {
        stroke: colour('accent'),
        width: 1.75,
        points: {
          size: 5,
          fill: colour('accent'),
          filter: ({ data }, line, all) => (all ? null : isolated(data[line])),
        },
      },
    ],
    hooks: {
      setCursor: [
        ({ cursor }) => latest.current.onPoint(latest.current.steps[cursor.idx ?? -1] ?? null),
      ],
      drawAxes: [(plot) => markStep(plot, latest.current, colour('warning')())],
      draw: [(plot) => markUnplottable(plot, latest.current, colour('error')(), colour('text')())],
    },
  };
}

/** Keeps the first and last points clear of the axis's labels and the edge. */
function stepRange(steps: readonly number[]): [number, number] {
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
  const drawn = (index: number) => typeof line[index] === 'number';
  return Array.from(line, (_, index) => index).filter(
    (index) => drawn(index) && !drawn(index - 1) && !drawn(index + 1),
  );
}

function markStep(plot: uPlot, { marked }: Chart, colour: string) {
  const { ctx, bbox } = plot;
  const x = marked === undefined ? NaN : plot.valToPos(marked, 'x', true);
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

/** NaN and Inf are crosses along the top. On a log scale, zeros are rings along the bottom. */
function markUnplottable(plot: uPlot, { steps, main, scale }: Chart, alarm: string, plain: string) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.font = `bold ${12 * uPlot.pxRatio}px system-ui, sans-serif`;
  ctx.textAlign = 'center';
  ctx.textBaseline = 'middle';
  const mark = (sign: string, y: number, applies: (reading: Reading | undefined) => boolean) => {
    let free = -Infinity;
    steps.forEach((step, index) => {
      const x = plot.valToPos(step, 'x', true);
      if (!applies(main[index]) || x < free) return;
      ctx.fillText(sign, x, y);
      // In a long run they would smear into a bar.
      free = x + MARK_SPACING * uPlot.pxRatio;
    });
  };
  ctx.fillStyle = alarm;
  mark('✕', bbox.top, (reading) => reading === 'nonfinite');
  ctx.fillStyle = plain;
  if (scale === 'log' && main.includes(0)) {
    const y = bbox.top + bbox.height - 4 * uPlot.pxRatio;
    mark('○', y, (reading) => reading === 0);
    ctx.fillText('0', bbox.left - 9 * uPlot.pxRatio, y);
  }
  ctx.restore();
}

export function dataFor({ steps, main, others = [], scale }: Chart): uPlot.AlignedData {
  const plotted = (reading: Reading | undefined) => {
    if (scale === 'log') return isPositive(reading) ? Math.log10(reading) : null;
    return typeof reading === 'number' ? reading : null;
  };
  return [steps, ...[...others, main].map((line) => steps.map((_, index) => plotted(line[index])))];
}
