import { useMemo, useState } from 'preact/hooks';
import type { Curve, CurvePair } from '../../model/trace';
import { formatNumber, withoutBackticks } from '../format';
import type { Axis, Line } from '../gradients/chart';
import { Figure } from '../gradients/Figure';
import { Plot } from '../gradients/Plot';
import { Prose } from '../parts/Prose';

/** Each pair of curves in one chart, on one step axis. `marked` is the step in which the runs part. */
export function Curves({ curves, marked }: { curves: CurvePair[]; marked?: number }) {
  const [pointed, onPoint] = useState<number | null>(null);
  const axis = useMemo((): Axis => {
    const ends = curves.flatMap(({ a, b }) => [a, b].map(({ steps }) => steps.at(-1) ?? 0));
    const marks = marked === undefined ? [] : [{ step: marked, tone: 'warning' as const }];
    return { span: [0, Math.max(0, ...ends)], marks };
  }, [curves, marked]);
  return (
    <>
      {curves.map((pair) => (
        <Pair pair={pair} axis={{ ...axis, pointed, onPoint }} />
      ))}
    </>
  );
}

function readingAt({ steps, values }: Curve, step: number | null | undefined): string {
  const reading = typeof step === 'number' ? values[steps.indexOf(step)] : values.at(-1);
  if (typeof reading === 'number') return formatNumber(reading, 4);
  return reading ? 'NaN/Inf' : '–';
}

function Pair({ pair, axis }: { pair: CurvePair; axis: Axis }) {
  const lines = useMemo(
    (): Line[] => [
      { steps: pair.a.steps, readings: pair.a.values, tone: 'muted' },
      // Dashed, so that A shows through where the two are the same.
      { steps: pair.b.steps, readings: pair.b.values, tone: 'accent', dashed: true },
    ],
    [pair],
  );
  const { pointed } = axis;
  const when = typeof pointed === 'number' ? `step ${pointed}` : 'last';
  return (
    <Figure
      title={<Prose text={pair.title} />}
      readout={`${when}: A ${readingAt(pair.a, pointed)} · B ${readingAt(pair.b, pointed)}`}
    >
      <Plot
        {...axis}
        lines={lines}
        scale={pair.is_logarithmic ? 'log' : 'linear'}
        label={`${withoutBackticks(pair.title)} of both runs`}
      />
    </Figure>
  );
}
