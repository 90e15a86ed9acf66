import type { TraceData } from './trace';

// The limit of gradviz/notebook/saved_output.py, less room for the output's other fields.
const MAX_SAVED_BYTES = 480_000;
const STEPS_KEPT = 50;

/** A notebook file puts each value on an indented line of its own. */
function sizeInNotebook(trace: TraceData): number {
  const text = JSON.stringify(trace, null, 1).replaceAll('\n', '\n      ');
  return new TextEncoder().encode(text).length;
}

function thinHistory({ history, ...rest }: TraceData): TraceData {
  const every = Math.max(Math.ceil(history.steps.length / STEPS_KEPT), 1);
  // Counted from the end, since the last steps are where a run goes wrong.
  const thin = <T>(values: T[]) => values.filter((_, at) => (values.length - 1 - at) % every === 0);
  const layers = history.layers.map(({ gradient_norm, update_ratio, ...layer }) => ({
    ...layer,
    gradient_norm: thin(gradient_norm),
    update_ratio: thin(update_ratio),
  }));
  const [steps, loss, reach] = [thin(history.steps), thin(history.loss), thin(history.reach)];
  return {
    ...rest,
    history: { ...history, steps, loss, reach, layers, stride: history.stride * every },
  };
}

const CUTS: [lost: string, cut: (trace: TraceData) => TraceData][] = [
  ['some steps of the plots', thinHistory],
  ['the ordinary step', (trace) => ({ ...trace, graph: null, timelines: [], recording: null })],
  [
    'the graphs of findings',
    (trace) => ({ ...trace, findings: trace.findings.map((each) => ({ ...each, graph: null })) }),
  ],
  ['later findings', (trace) => ({ ...trace, findings: trace.findings.slice(0, 5) })],
];

/** A streamed trace, cut down to be saved where no kernel is left to do that. */
export function slimmed(whole: TraceData): TraceData {
  let trace = whole;
  const lost: string[] = [];
  for (const [what, cut] of CUTS) {
    if (sizeInNotebook(trace) <= MAX_SAVED_BYTES) break;
    lost.push(what);
    const notice = `left out to keep the notebook small: ${lost.join(', ')}`;
    trace = { ...cut(trace), blind_spots: [...whole.blind_spots, notice] };
  }
  return trace;
}
