import { stuckClause } from '../../model/health';
import type { TraceData } from '../../model/trace';
import { doubtAbout, wasTraced, type Doubt } from '../../model/verdict';
import { counted } from '../format';
import { useHost } from '../host';

const TITLES: Record<Doubt, string> = {
  fault: 'No verdict',
  unchecked: 'No verdict on the whole run',
  'missing-ranks': 'No verdict on the whole job',
  unfinished: 'No findings so far',
  failed: 'No autograd cause found',
  'no-backward': 'No gradient was checked',
  unlinked: 'No verdict on training',
  stuck: 'No cause found',
  ignored: 'No other findings',
};

function titleOf({ status, health }: TraceData, doubt: Doubt | null, stalled: boolean): string {
  if (doubt === 'unfinished' && status === 'interrupted') return 'No findings before it stopped';
  if (doubt === 'unfinished' && stalled) return 'No findings at the last update';
  if (doubt === 'stuck') return `${TITLES.stuck}, but ${stuckClause(health)}`;
  return doubt ? TITLES[doubt] : 'No problems found';
}

function explanation(trace: TraceData, doubt: Doubt | null): string {
  if (!wasTraced(trace) && trace.status !== 'running') return 'Nothing was traced.';
  const operations = counted(trace.operations, 'operation');
  const calls = trace.backward_calls;
  const seen = `Observed ${operations} and ${calls ? counted(calls, 'backward call') : 'no backward call'}.`;
  if (doubt === 'unlinked') return `${seen} No update could be linked to a loss.`;
  return doubt === 'missing-ranks'
    ? `${seen} ${counted(trace.missing_ranks.length, 'rank')} left no trace.`
    : seen;
}

/** Stands in for the findings where there are none. */
export function Verdict({ trace }: { trace: TraceData }) {
  const doubt = doubtAbout(trace);
  const stalled = useHost().feed.stalled.value !== null;
  return (
    <div class="gv-verdict">
      <h3>{titleOf(trace, doubt, stalled)}</h3>
      <p class="gv-muted">{explanation(trace, doubt)}</p>
    </div>
  );
}
