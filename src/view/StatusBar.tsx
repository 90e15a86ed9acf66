import type { ComponentChildren } from 'preact';
import { useState } from 'preact/hooks';
import { isEnding, UNFINISHED } from '../model/feed';
import { isStuck } from '../model/health';
import type { TraceData } from '../model/trace';
import { doubtAbout, wasTraced } from '../model/verdict';
import { download, pageFor } from './download';
import { counted, formatNumber, formatSeconds } from './format';
import { useHost } from './host';
import { Icon, IconButton, type IconName } from './parts/Icon';
import { Alert } from './parts/Message';

const STATUS: Record<TraceData['status'], [string, IconName]> = {
  running: ['Running', 'running'],
  finished: ['Finished', 'ok'],
  failed: ['Failed', 'error'],
  interrupted: ['Interrupted', 'stopped'],
};

function progressOf(trace: TraceData, live: boolean): ComponentChildren {
  const { steps, seconds, operations, ignored } = trace;
  if (trace.comparison) return trace.comparison.verdict;
  if (!wasTraced(trace) && !live) return 'not traced';
  const work = steps > 0 ? counted(steps, 'step') : counted(operations, 'operation');
  const stuck = trace.health.losses.find(isStuck);
  const showsRate = steps > 0 && seconds > 0 && (live || (steps >= 10 && seconds >= 1));
  return (
    <>
      {work}
      {showsRate && <span class="gv-rate"> · {formatNumber(steps / seconds)} steps/s</span>}
      {` · ${formatSeconds(seconds)}`}
      {stuck && ` · loss ${stuck.trend}`}
      {ignored > 0 && ` · ${ignored} ignored`}
    </>
  );
}

function noticeOf(stalled: string | null): string | null {
  if (stalled === UNFINISHED)
    return 'The run had not ended when this was saved. It may have died, or gone on.';
  if (stalled === 'Kernel gone')
    return 'The kernel died or was stopped. This is what was last saved of the run.';
  return isEnding(stalled) ? 'The run did not finish. This is what was last seen of it.' : null;
}

export function StatusBar({ trace }: { trace: TraceData }) {
  const { feed, script } = useHost();
  const [exportFailed, setExportFailed] = useState(false);
  const stalled = feed.stalled.value;
  const notice = noticeOf(stalled);
  const state = trace.comparison ? (['Two runs', 'compare'] as const) : STATUS[trace.status];
  const [word, plainIcon] = stalled ? [stalled, 'stopped' as const] : state;
  // A run that ends without an exception may have computed nonsense, or gone unchecked.
  const worst = trace.findings.find(({ severity }) => severity !== 'note')?.severity;
  const icon =
    trace.status === 'finished' && !trace.comparison
      ? (worst ?? (doubtAbout(trace) ? 'unknown' : trace.findings.length ? 'note' : plainIcon))
      : plainIcon;

  const exportPage = async () => {
    const text = await script?.().catch(() => null);
    setExportFailed(!text);
    const ending = isEnding(stalled) ? stalled : undefined;
    if (text) download('gradviz-trace.html', 'text/html', pageFor(trace, text, ending));
  };
  return (
    <>
      <header class="gv-status">
        <Icon name={icon} />
        <strong role="status">{word}</strong>
        <span class="gv-progress">{progressOf(trace, trace.status === 'running' && !stalled)}</span>
        {trace.status === 'running' && worst && (
          <span class="gv-count" role="img" aria-label={counted(trace.findings.length, 'finding')}>
            <Icon name={worst} />
            {trace.findings.length}
          </span>
        )}
        {script && (
          <IconButton icon="download" label="Export as HTML" onClick={() => void exportPage()} />
        )}
      </header>
      {notice && <p class="gv-notice">{notice}</p>}
      {exportFailed && <Alert text="The page could not be exported: its script did not load." />}
    </>
  );
}
