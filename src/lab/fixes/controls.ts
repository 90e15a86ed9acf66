import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { ControlsFor } from '../../model/fixes';
import type { TraceData } from '../../model/trace';
import { wasTraced } from '../../model/verdict';
import type { OpenTrace } from '../traces';
import { FixApplier } from './FixApplier';
import { FixVerifier } from './FixVerifier';

export type ControlsInTrace = (
  trace: OpenTrace,
  notebook: () => NotebookPanel | null,
) => ControlsFor;

/** A bare %gradtrace traces nothing: it explains another cell, the one that failed. */
const tracedCell = (trace: TraceData | null) => (trace && wasTraced(trace) ? trace.cell_id : null);

/** A cell's output and the sidebar show the same state of each fix. */
export function createFixControls(app: JupyterFrontEnd): ControlsInTrace {
  const byTrace = new WeakMap<OpenTrace, Map<string, [FixApplier, FixVerifier]>>();
  return (trace, notebook) => (finding, fix) => {
    const known = byTrace.get(trace) ?? new Map<string, [FixApplier, FixVerifier]>();
    const key = JSON.stringify([finding.id, fix.edits]);
    const [applier, verifier] = known.get(key) ?? [new FixApplier(app), new FixVerifier()];
    byTrace.set(trace, known.set(key, [applier, verifier]));
    const data = () => trace.feed.trace.peek();
    return {
      applying: applier.status,
      apply: () => void applier.apply(notebook(), tracedCell(data()), finding, fix),
      undo: () => applier.undo(),
      verifying: verifier.status,
      ask: () => verifier.ask(notebook(), data()?.id ?? '', finding, fix),
      start: (timeout) => verifier.start(timeout),
      cancel: () => verifier.cancel(),
    };
  };
}
