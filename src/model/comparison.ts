import type { ComparisonData, Curve, TraceData } from './trace';

/** What the kernel needs of a trace to compare it. */
export function comparable(trace: TraceData): TraceData {
  const findings = trace.findings.map((each) => ({ ...each, graph: null }));
  return { ...trace, findings, timelines: [], recording: null };
}

function lossesOf({ history }: TraceData): (Curve & { name: string | null })[] {
  const only = { name: null, steps: history.steps, loss: history.loss };
  const all = history.objectives.length > 0 ? history.objectives : [only];
  return all.map(({ name, steps, loss }) => ({ name, steps, values: loss }));
}

/** Both runs' losses, which can be shown while the kernel is busy or gone. */
export function lossCurves(a: TraceData, b: TraceData): ComparisonData['curves'] {
  const [ours, theirs] = [lossesOf(a), lossesOf(b)];
  const none = { name: null, steps: [], values: [] };
  return Array.from({ length: Math.max(ours.length, theirs.length) }, (_, index) => {
    const [first, second] = [ours[index] ?? none, theirs[index] ?? none];
    const name = second.name ?? first.name ?? 'loss';
    const title = name === 'loss' ? 'Loss' : `\`${name}\``;
    return { title, is_logarithmic: false, a: first, b: second };
  }).filter((pair) => pair.a.steps.length + pair.b.steps.length > 0);
}
