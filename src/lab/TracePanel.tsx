import { Widget } from '@lumino/widgets';
import { signal, type ReadonlySignal, type Signal } from '@preact/signals';
import { useMemo } from 'preact/hooks';
import { isStuck } from '../model/health';
import type { View } from '../model/selection';
import type { Place } from '../model/trace';
import { isPartlyUnchecked } from '../model/verdict';
import { counted } from '../view/format';
import { mount } from '../view/mount';
import { IconButton } from '../view/parts/Icon';
import { Workbench } from '../view/Workbench';
import type { ControlsInTrace } from './fixes/controls';
import { EveryCellSwitch } from './EveryCellSwitch';
import { labHost } from './host';
import type { NotebookTraces } from './NotebookTraces';
import type { OpenTrace } from './traces';

interface Options {
  label: string;
  active: ReadonlySignal<NotebookTraces | null>;
  goTo: (notebook: NotebookTraces, place: Place) => void;
  controlsIn: ControlsInTrace;
  traceCell: () => void;
  openInMainArea?: () => void;
}

/** The active notebook's traces, in the sidebar or the main area. It draws once first shown. */
export class TracePanel extends Widget {
  private readonly view = signal<View>('findings');
  private unmount: (() => void) | undefined;

  constructor(private readonly options: Options) {
    super();
    this.addClass('gv-lab-panel');
    this.node.tabIndex = -1;
  }

  protected override onAfterAttach(): void {
    if (this.isVisible) this.onAfterShow();
  }

  protected override onAfterShow(): void {
    this.unmount ??= mount(this.node, <Body {...this.options} view={this.view} />);
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  override dispose(): void {
    this.unmount?.();
    super.dispose();
  }
}

function Body(props: Options & { view: Signal<View> }) {
  const { label, active, goTo, controlsIn, traceCell, openInMainArea, view } = props;
  const notebook = active.value;
  const trace = notebook?.current.value;
  const host = useMemo(
    () =>
      notebook &&
      trace &&
      labHost(trace, {
        view,
        fit: 'panel',
        goTo: (place) => goTo(notebook, place),
        controlsFor: controlsIn(trace, () => notebook.panel),
      }),
    [notebook, trace, view, goTo, controlsIn],
  );
  return (
    <div class="gv-root gv-sidebar" role="region" aria-label={label}>
      <header class="gv-sidebar-head">
        <h2>gradviz</h2>
        <span class="gv-notebook" title={notebook?.name.value}>
          {notebook?.name.value}
        </span>
        {openInMainArea && (
          <IconButton icon="expand" label="Open in the main area" onClick={openInMainArea} />
        )}
        {notebook && trace && <TraceList notebook={notebook} current={trace} />}
      </header>
      {host ? (
        <Workbench key={host.feed} host={host} />
      ) : (
        <Welcome traceCell={notebook ? traceCell : undefined} />
      )}
      {notebook && <EveryCellSwitch key={notebook} panel={notebook.panel} />}
    </div>
  );
}

// With AM or PM the summary is too long for a narrow sidebar.
const CLOCK = { timeStyle: 'short', hourCycle: 'h23' } as const;

function summaryOf({ feed }: OpenTrace): string {
  const trace = feed.trace.value;
  if (!trace) return 'Unreadable trace';
  const time = new Date(trace.started * 1000).toLocaleTimeString([], CLOCK);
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

function TraceList({ notebook, current }: { notebook: NotebookTraces; current: OpenTrace }) {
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

function Welcome({ traceCell }: { traceCell?: () => void }) {
  return (
    <div class="gv-page gv-welcome">
      <h3>Find out why training broke</h3>
      <p>{traceCell ? 'Run this once:' : 'Open a notebook, and run this once:'}</p>
      <code class="gv-source">%load_ext gradviz</code>
      <p>Put this on the first line of the cell that fails or does not learn, and run it:</p>
      <code class="gv-source">%%gradtrace</code>
      <p class="gv-muted">
        The cause, the graph and the gradients appear here while the cell runs.
      </p>
      {traceCell && (
        <button type="button" class="gv-button" onClick={traceCell}>
          Or trace the current cell now
        </button>
      )}
    </div>
  );
}
