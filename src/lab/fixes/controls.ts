import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { ControlsFor } from '../../model/fixes';
import type { OpenTrace } from '../traces';
import { FixApplier } from './FixApplier';
import { FixVerifier } from './FixVerifier';

export type ControlsInTrace = (
  trace: OpenTrace,
  notebook: () => NotebookPanel | null,
) => ControlsFor;

/** A cell's output and the sidebar show the same state of each fix. */
export function createFixControls(app: JupyterFrontEnd): ControlsInTrace {
  const byTrace = new WeakMap<OpenTrace, Map<string, [FixApplier, FixVerifier]>>();
  return (trace, notebook) => (finding, fix) => {
    const known = byTrace.get(trace) ?? new Map<string, [FixApplier, FixVerifier]>();
    const key = JSON.stringify([finding.id, fix.edits]);
    const [applier, verifier] = known.get(key) ?? [new FixApplier(app), new FixVerifier()];
    byTrace.set(trace, known.set(key, [applier, verifier]));
    const id = () => trace.feed.trace.peek()?.id ?? '';
    const subject = () => ({ panel: notebook(), trace: id(), finding, fix });
    return {
      applying: applier.status,
      apply: () => void applier.apply(subject()),
      propose: () => void applier.propose(subject()),
      undo: () => applier.undo(),
      rerunning: applier.rerunner.status,
      run: (steps) => void applier.run(subject(), steps),
      verifying: verifier.status,
      ask: () => verifier.ask(notebook(), id(), finding, fix),
      start: (timeout, skip) => verifier.start(timeout, skip),
      cancel: () => verifier.cancel(),
    };
  };
}
