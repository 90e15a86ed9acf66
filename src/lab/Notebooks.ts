import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { signal } from '@preact/signals';
import { NotebookTraces } from './NotebookTraces';
import type { OpenTrace } from './traces';

/** The traces of every open notebook, and which notebook is active. */
export class Notebooks {
  readonly active = signal<NotebookTraces | null>(null);
  private readonly byPanel = new WeakMap<NotebookPanel, NotebookTraces>();

  constructor(
    private readonly tracker: INotebookTracker,
    private readonly onOpened: (traces: NotebookTraces) => void,
  ) {
    const follow = () => {
      this.active.value = tracker.currentWidget && this.of(tracker.currentWidget);
    };
    tracker.forEach((panel) => this.of(panel));
    tracker.widgetAdded.connect((_, panel) => this.of(panel));
    tracker.currentChanged.connect(follow);
    follow();
  }

  /** The notebook that shows `element`, or else the active one. */
  around(element: Element): NotebookPanel | null {
    return this.tracker.find(({ node }) => node.contains(element)) ?? this.tracker.currentWidget;
  }

  /** Brings the panels to a trace that `output` shows. */
  choose(trace: OpenTrace, output: Element): void {
    const panel = this.tracker.find(({ node }) => node.contains(output));
    if (panel) this.of(panel).choose(trace);
  }

  private of(panel: NotebookPanel): NotebookTraces {
    let traces = this.byPanel.get(panel);
    if (!traces) {
      traces = new NotebookTraces(panel);
      this.byPanel.set(panel, traces);
      this.onOpened(traces);
    }
    return traces;
  }
}
