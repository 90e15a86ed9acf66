import { pack, TooLarge } from './packing';
import type { TraceData } from './trace';

// The limit of gradviz/notebook/saved_output.py, less room for the output's other fields.
const MAX_SAVED_BYTES = 480_000;
const FEWEST_STEPS = 15;

/** A notebook file puts each value on an indented line of its own. */
function fits(data: object): boolean {
  const text = JSON.stringify(data, null, 1).replaceAll('\n', '\n      ');
  return new TextEncoder().encode(text).length <= MAX_SAVED_BYTES;
}

/** Halves every long series, and so its steps too. It counts from the end, where a run goes wrong. */
function halveHistory({ history, ...rest }: TraceData): TraceData {
  const thin = (_: string, value: unknown) =>
    Array.isArray(value) && value.length > FEWEST_STEPS && !(value[0] instanceof Object)
      ? value.filter((_, at) => (value.length - at) % 2 === 1)
      : value;
  const halved = JSON.parse(JSON.stringify(history, thin)) as typeof history;
  return { ...rest, history: { ...halved, stride: history.stride * 2 } };
}

function* everSmaller(trace: TraceData): Generator<[lost: string, TraceData]> {
  while (trace.history.steps.length > FEWEST_STEPS) {
    yield ['some steps of the plots', (trace = halveHistory(trace))];
  }
  yield ['the ordinary step', (trace = { ...trace, graph: null, timelines: [], recording: null })];
  const findings = trace.findings.map((each) => ({ ...each, graph: null }));
  yield ['the graphs of findings', { ...trace, findings }];
  yield ['later findings', { ...trace, findings: findings.slice(0, 5) }];
}

function packedIfItFits(trace: TraceData): object | null {
  try {
    const packed = pack(trace);
    return fits(packed) ? packed : null;
  } catch (error) {
    if (error instanceof TooLarge) return null;
    throw error;
  }
}

/** A streamed trace as it is saved in an output where no kernel is left to do that. */
export function slimmed(whole: TraceData): object {
  let saved = fits(whole) ? whole : packedIfItFits(whole);
  let trace = whole;
  const lost = new Set<string>();
  for (const [what, smaller] of saved ? [] : everSmaller(whole)) {
    const notice = `left out to keep the notebook small: ${[...lost.add(what)].join(', ')}`;
    trace = { ...smaller, blind_spots: [...whole.blind_spots, notice] };
    if ((saved = packedIfItFits(trace))) break;
  }
  return saved ?? trace;
}
