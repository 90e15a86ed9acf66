import type { Contents } from '@jupyterlab/services';
import { Widget } from '@lumino/widgets';
import { signal, type ReadonlySignal, type Signal } from '@preact/signals';
import { useMemo, useState } from 'preact/hooks';
import type { View } from '../model/selection';
import type { Place } from '../model/trace';
import { mount } from '../view/mount';
import { IconButton } from '../view/parts/Icon';
import { Workbench } from '../view/Workbench';
import type { ControlsInTrace } from './fixes/controls';
import { EveryCellSwitch } from './EveryCellSwitch';
import { labHost } from './host';
import type { NotebookTraces } from './NotebookTraces';
import { traceDeeply } from './traceCell';
import { TraceList } from './TraceList';
import { TwoRuns } from './TwoRuns';

interface Options {
  label: string;
  active: ReadonlySignal<NotebookTraces | null>;
  goTo: (notebook: NotebookTraces, place: Place) => void;
  controlsIn: ControlsInTrace;
  contents: Contents.IManager;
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
  const { label, active, goTo, controlsIn, contents, traceCell, openInMainArea, view } = props;
  const [isComparing, setComparing] = useState(false);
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
        traceDeeply: () => void traceDeeply(notebook.panel, trace),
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
        {notebook && (
          <IconButton
            icon="compare"
            label="Compare two runs"
            pressed={isComparing}
            onClick={() => setComparing(!isComparing)}
          />
        )}
        {openInMainArea && (
          <IconButton icon="expand" label="Open in the main area" onClick={openInMainArea} />
        )}
        {notebook && trace && !isComparing && <TraceList notebook={notebook} current={trace} />}
      </header>
      {notebook && isComparing ? (
        <TwoRuns key={notebook} notebook={notebook} contents={contents} goTo={goTo} />
      ) : host ? (
        <Workbench key={host.feed} host={host} />
      ) : (
        <Welcome traceCell={notebook ? traceCell : undefined} />
      )}
      {notebook && <EveryCellSwitch key={notebook} panel={notebook.panel} />}
    </div>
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
