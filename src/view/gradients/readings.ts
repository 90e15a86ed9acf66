import type { Measure, Reading } from '../../model/layers';
import type { History } from '../../model/trace';
import { counted, formatNumber } from '../format';

export const MEASURE_WORDS: Record<Measure, { name: string; meaning: string }> = {
  gradient_norm: { name: 'Gradient', meaning: 'The norm of the gradient, before any clipping' },
  update_ratio: { name: 'Update', meaning: 'How far a step moves the weight, ÷ the weight' },
  activation_scale: { name: 'Output', meaning: 'The root mean square of the layer’s output' },
  dead_share: { name: 'Dead', meaning: 'The share of units that are dead or saturated after it' },
};

/** A reading that is undefined was never taken. One that is null was, and found nothing. */
export function readingText(reading: Reading | undefined, measure?: Measure, digits = 3): string {
  if (typeof reading !== 'number') return reading ? 'NaN/Inf' : reading === null ? 'none' : '–';
  if (measure !== 'dead_share') return formatNumber(reading, digits);
  if (reading > 0 && reading < 0.005) return '<1%';
  return reading < 1 && reading >= 0.995 ? '>99%' : `${Math.round(100 * reading)}%`;
}

export function isPositive(reading: Reading | undefined): reading is number {
  return typeof reading === 'number' && reading > 0;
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

/** The whole powers of ten that enclose the positive readings. */
export function decades(
  rows: readonly (readonly (Reading | undefined)[])[],
): [low: number, high: number] | null {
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

/** It gives no advice: reaching back can be meant, and where it is not, a finding says what to do. */
export function reachSentence({ reach, objectives }: History): string {
  const most = reach.reduce((a, b) => Math.max(a, b), 0);
  if (most > 0) return `Gradients reach back through up to ${counted(most, 'earlier step')}.`;
  const ofState =
    ' If the model has a detached state, its values carry forward, but earlier steps learn nothing ' +
    'from a later loss.';
  return `Each gradient stays within its own step.${objectives.length > 1 ? '' : ofState}`;
}
