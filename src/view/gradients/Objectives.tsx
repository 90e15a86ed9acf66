import { useMemo } from 'preact/hooks';
import { indexAt, type Series } from '../../model/layers';
import type { Finding, History, TraceData } from '../../model/trace';
import { withoutBackticks } from '../format';
import { useHost } from '../host';
import { PlaceLink } from '../parts/Source';
import type { Axis, Line, Tone } from './chart';
import { Figure } from './Figure';
import { Plot } from './Plot';
import { coverage, gapBefore, isPositive, lossScale, readingText } from './readings';

export const SEVERITY_TONES: Record<Finding['severity'], Tone> = {
  error: 'error',
  warning: 'warning',
  note: 'muted',
};
const TONES: Tone[] = ['accent', 'success', 'text'];
const MAX_OBJECTIVES = 16;
const MAX_IN_KEY = 8;

/** A run with no update, or a trace from before objectives had curves, has one loss. */
function curvesOf({ objectives, steps, loss }: History) {
  const only = {
    steps,
    loss,
    learning_rate: [],
    spikes: [],
    name: null,
    optimizer: null,
    place: null,
  };
  return (objectives.length > 0 ? objectives.slice(0, MAX_OBJECTIVES) : [only]).map(
    (each, index) => {
      const tone = TONES[index % TONES.length];
      const hasRate = (_: unknown, at: number) => (each.learning_rate[at] ?? null) !== null;
      const rate: Line = {
        steps: each.steps.filter(hasRate),
        readings: each.learning_rate.filter(hasRate),
        tone,
        // Equal rates would hide each other.
        dashed: index % 2 === 1,
      };
      return { ...each, rate, lines: [{ steps: each.steps, readings: each.loss, tone }] as [Line] };
    },
  );
}

function readout({ steps, readings }: Series, step: number | null = null): string {
  const at = Math.max(indexAt(steps, step), 0);
  return `${readingText(readings[at])} at step ${steps[at] ?? 0}`;
}

/** Each loss has a chart of its own, since their scales differ. */
export function Objectives(props: { trace: TraceData; axis: Axis; plotted: number[] }) {
  const { trace, axis, plotted } = props;
  const finding = useHost().selection.finding.value;
  const curves = useMemo(() => curvesOf(trace.history), [trace.history]);
  const rated = useMemo(() => curves.filter(({ rate }) => rate.steps.length > 0), [curves]);
  const rates = useMemo(() => rated.map(({ rate }) => rate), [rated]);
  const allRates = rates.flatMap(({ readings }) => readings);
  const isAlone = curves.length === 1;
  const sampled = coverage(plotted, trace.steps);

  return (
    <section class="gv-figure" aria-label="Objectives">
      {curves.map(({ name, optimizer, place, lines, loss, spikes }) => (
        <Figure
          title={
            <>
              {name === null ? 'Loss' : <code>{name}</code>} {place && <PlaceLink place={place} />}
            </>
          }
          readout={readout(lines[0], axis.pointed)}
        >
          <Plot
            {...axis}
            label={isAlone ? 'Loss by step' : `Loss ${name ?? `of ${optimizer}`} by step`}
            lines={lines}
            spikes={spikes}
            scale={lossScale(loss)}
            height={isAlone ? 104 : 84}
          />
        </Figure>
      ))}
      {rates.length > 0 && (
        <Figure
          title="Learning rate"
          readout={rated.map(({ optimizer, rate }) => (
            <span class="gv-rate-readout">
              {!isAlone && (
                <span class="gv-key-line" data-tone={rate.tone} data-dashed={rate.dashed} />
              )}
              {!isAlone && <code>{optimizer}</code>}
              {readingText(rate.readings[Math.max(indexAt(rate.steps, axis.pointed ?? null), 0)])}
            </span>
          ))}
        >
          <Plot
            {...axis}
            label="Learning rate by step"
            lines={rates}
            scale={!isAlone && allRates.every(isPositive) ? 'log' : 'linear'}
            height={68}
          />
        </Figure>
      )}
      <Key findings={trace.findings} curves={curves} axis={axis} />
      {sampled && (
        <p class="gv-muted gv-small" role="note">
          {sampled} {gapBefore(plotted, finding?.step)}
        </p>
      )}
    </section>
  );
}

/** Names the marks on the charts. Each leads to its step. */
function Key(props: { findings: Finding[]; curves: ReturnType<typeof curvesOf>; axis: Axis }) {
  const { findings, curves, axis } = props;
  const spikes = [...new Set(curves.flatMap((each) => each.spikes))].slice(0, MAX_IN_KEY);
  const losses = curves.flatMap(({ loss }) => loss);
  const bad = losses.filter((reading) => reading === 'nonfinite').length;
  if (findings.length + spikes.length + bad === 0) return null;
  const link = (step: number, title?: string) => (
    <button type="button" class="gv-link" title={title} onClick={() => axis.onPin?.(step)}>
      step {step}
    </button>
  );
  return (
    <ul class="gv-key" aria-label="Marks">
      {findings.slice(0, MAX_IN_KEY).map(({ kind, severity, step, title }) => (
        <li>
          <span class="gv-key-step" data-tone={SEVERITY_TONES[severity]} />
          {kind}, from {link(step, withoutBackticks(title))}
        </li>
      ))}
      {spikes.length > 0 && (
        <li>
          <span data-tone="warning">▼</span>
          {spikes.length === 1 ? 'spike' : 'spikes'} in {spikes.map((step) => link(step))}
        </li>
      )}
      {bad > 0 && (
        <li>
          <span class="gv-bad">✕</span>
          NaN/Inf{bad === losses.length && ' throughout'}
        </li>
      )}
    </ul>
  );
}
