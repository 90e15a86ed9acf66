import type { History } from '../../model/trace';
import { counted, formatNumber } from '../format';

export type Reading = History['loss'][number];
export type Measure = 'gradient_norm' | 'update_ratio';
/** The readings that a colour scale cannot show. */
export type Special = 'zero' | 'missing' | 'nonfinite';

export const SPECIAL_WORDS: Record<Special, string> = {
  zero: 'zero',
  missing: 'none',
  nonfinite: 'NaN/Inf',
};

export function specialOf(reading: Reading | undefined): Special | null {
  if (reading === null || reading === undefined) return 'missing';
  if (reading === 'nonfinite') return 'nonfinite';
  return reading === 0 ? 'zero' : null;
}

export function readingText(reading: Reading | undefined): string {
  return typeof reading === 'number'
    ? formatNumber(reading)
    : SPECIAL_WORDS[reading ? 'nonfinite' : 'missing'];
}

export function isPositive(reading: Reading | undefined): reading is number {
  return typeof reading === 'number' && reading > 0;
}

/** Only the steps in which some layer was measured: a step that was skipped must not look dead. */
export function measuredOnly(history: History, measure: Measure): History {
  const { steps, layers } = history;
  const measured = steps.map((_, index) => layers.some((each) => each[measure][index] != null));
  if (!measured.includes(true) || !measured.includes(false)) return history;
  const kept = <T>(values: T[]) => values.filter((_, index) => measured[index]);
  return {
    ...history,
    steps: kept(steps),
    layers: layers.map((each) => ({ ...each, [measure]: kept(each[measure]) })),
  };
}

/** How many of a run's `total` steps have a reading in `steps`; null if all do. */
export function coverage(steps: readonly number[], total: number): string | null {
  const all = Math.max(total, (steps.at(-1) ?? 0) + 1);
  if (steps.length >= all) return null;
  return `Sampled: ${steps.length} of ${counted(all, 'step')} shown.`;
}

/** Without this, a line that ends short of a finding looks like a run that broke earlier. */
export function gapBefore(steps: readonly number[], step: number | undefined): string | null {
  const last = steps.findLast((each) => step !== undefined && each < step);
  if (step === undefined || last === undefined || last === step - 1) return null;
  const gap = last === step - 2 ? `step ${last + 1}` : `steps ${last + 1}–${step - 1}`;
  return `The sample skips ${gap}, just before the finding.`;
}

/** The index of the last step up to `step`; null asks for the last of all. */
export function indexAt(steps: readonly number[], step: number | null): number {
  return Math.max(
    steps.findLastIndex((each) => step === null || each <= step),
    0,
  );
}

/** Readings thin out as a run grows, so each gets a column as wide as the steps until the next. */
export function columnEdges(steps: readonly number[]): number[] {
  const [first = 0, last = 0] = [steps[0], steps.at(-1)];
  const end = last + Math.max((last - first) / Math.max(steps.length - 1, 1), 1);
  return [...steps, end].map((step) => (step - first) / (end - first));
}

/** Unbroken stretches of one special kind among the first `length` readings. */
export function specialRuns(readings: readonly Reading[], length: number) {
  const runs: { kind: Special; start: number; length: number }[] = [];
  for (let index = 0; index < length; index++) {
    const kind = specialOf(readings[index]);
    const last = runs.at(-1);
    if (last?.kind === kind && last.start + last.length === index) last.length++;
    else if (kind) runs.push({ kind, start: index, length: 1 });
  }
  return runs;
}

/** The whole powers of ten that enclose the positive readings. */
export function decades(rows: readonly (readonly Reading[])[]): [low: number, high: number] | null {
  const values = rows.flat().filter(isPositive);
  if (values.length === 0) return null;
  const low = Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b))));
  const high = Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b))));
  return [low, Math.max(high, low + 1)];
}

/** On a linear scale, a loss that explodes flattens every step before it. */
export function lossScale(loss: readonly Reading[]): 'linear' | 'log' {
  const [low, high] = decades([loss]) ?? [0, 0];
  const hasNegatives = loss.some((reading) => typeof reading === 'number' && reading < 0);
  return high - low > 4 && !hasNegatives ? 'log' : 'linear';
}

export function reachSentence(reach: readonly number[]): string {
  const most = reach.reduce((a, b) => Math.max(a, b), 0);
  if (most === 0) {
    return (
      'Each gradient stays within its own step. If the model has a detached state, its values carry ' +
      'forward, but earlier steps learn nothing from a later loss.'
    );
  }
  return `Gradients reach back through up to ${counted(most, 'earlier step')}. Detaching between steps would keep the state’s values and cut this to 0.`;
}
