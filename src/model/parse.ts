import validate from 'built:validator';
import { PACKED_FORMAT, TooLarge, unpack } from './packing';
import type { TraceData } from './trace';

export type Parsed = { trace: TraceData; problem?: never } | { trace?: never; problem: string };

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Checks data from a notebook, file or kernel, none of which is trusted. */
export function parseTrace(data: unknown): Parsed {
  if (isRecord(data) && typeof data.format === 'number' && data.format > PACKED_FORMAT) {
    return {
      problem:
        `This trace has format ${data.format}, and this viewer reads up to format ${PACKED_FORMAT}. ` +
        'Upgrade jupyterlab-gradviz where JupyterLab runs.',
    };
  }
  // Validation fills in defaults, and the original may belong to the notebook.
  let copy: unknown = structuredClone(data);
  try {
    if (isRecord(copy) && copy.format === PACKED_FORMAT) copy = unpack(copy);
  } catch (error) {
    const what = error instanceof TooLarge ? 'expands beyond the limit' : 'is damaged';
    return { problem: `This trace is malformed: its packed part ${what}.` };
  }
  if (validate(copy)) return { trace: copy };
  const error = validate.errors?.[0];
  const field = error?.instancePath ? `\`${error.instancePath.slice(1)}\`` : 'it';
  return { problem: `This trace is malformed: ${field} ${error?.message ?? 'is not valid'}.` };
}
