// What a trace without findings may claim. gradviz/render/summary.py draws the same lines for text.
import { isStuck } from './health';
import type { TraceData } from './trace';

/** Why having no findings does not mean that all is well. */
export type Doubt =
  | 'fault'
  | 'unchecked'
  | 'missing-ranks'
  | 'unfinished'
  | 'failed'
  | 'no-backward'
  | 'unlinked'
  | 'stuck'
  | 'ignored';

/** Something should have been checked and was not. That weighs as much as a finding. */
export const isPartlyUnchecked = (trace: TraceData) =>
  Boolean(trace.fault) || trace.failed_rules.length > 0 || trace.unseen_backward_calls > 0;

export function doubtAbout(trace: TraceData): Doubt | null {
  if (trace.fault) return 'fault';
  if (isPartlyUnchecked(trace)) return 'unchecked';
  if (trace.missing_ranks.length > 0) return 'missing-ranks';
  if (trace.status === 'running' || trace.status === 'interrupted') return 'unfinished';
  if (trace.error || trace.status === 'failed') return 'failed';
  if (trace.backward_calls === 0) return 'no-backward';
  if (trace.health.is_unlinked) return 'unlinked';
  if (trace.health.losses.some(isStuck)) return 'stuck';
  return trace.ignored > 0 ? 'ignored' : null;
}

/** A bare `%gradtrace` explains code that ran untraced, so it has no steps or times to tell. */
export const wasTraced = ({ operations, seconds }: TraceData) => operations > 0 || seconds > 0;

/** False where every view but the findings would be empty. */
export function hasEvidence(trace: TraceData): boolean {
  const drawn = [trace, ...trace.findings].some(
    ({ graph, timelines }) => graph?.nodes.length || timelines.length,
  );
  return (
    drawn ||
    trace.memory !== null ||
    trace.history.steps.length > 0 ||
    trace.findings.some(({ path }) => path.length > 0)
  );
}
