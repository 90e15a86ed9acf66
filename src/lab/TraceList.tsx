import { isStuck } from '../model/health';
import { isPartlyUnchecked } from '../model/verdict';
import { counted } from '../view/format';
import type { NotebookTraces } from './NotebookTraces';
import type { OpenTrace } from './traces';

// With AM or PM the summary is too long for a narrow sidebar.
const CLOCK = { timeStyle: 'short', hourCycle: 'h23' } as const;

export function summaryOf({ feed }: OpenTrace): string {
  const trace = feed.trace.value;
  if (!trace) return 'Unreadable trace';
  const time = new Date(trace.started * 1000).toLocaleTimeString([], CLOCK);
  if (trace.comparison) return `Comparison · ${time}`;
  const { status, findings } = trace;
  const unchecked = isPartlyUnchecked(trace);
  const stuck = findings.length === 0 && trace.health.losses.find(isStuck);
  // "0 findings" would pass a run that did not learn, or was not watched whole, for a healthy one.
  const counts = findings.length > 0 || (status === 'finished' && !unchecked && !stuck);
  const outcome = counts ? [counted(findings.length, 'finding')] : [];
  if (stuck) outcome.push(`loss ${stuck.trend}`);
  if (unchecked) outcome.push('not all checked');
  if (status !== 'finished') outcome.push(feed.stalled.value?.toLowerCase() ?? status);
  return [trace.cell === null ? 'Trace' : `Cell ${trace.cell}`, ...outcome, time].join(' · ');
}

export function TraceList({ notebook, current }: { notebook: NotebookTraces; current: OpenTrace }) {
  const traces = notebook.all.value;
  return (
    <select
      aria-label="Trace"
      title={`Traces of ${notebook.name.value}`}
      value={traces.indexOf(current)}
      onChange={(event) =>
        (notebook.chosen.value = traces[Number(event.currentTarget.value)] ?? null)
      }
    >
      {traces.map((trace, index) => (
        <option value={index}>{summaryOf(trace)}</option>
      ))}
    </select>
  );
}
