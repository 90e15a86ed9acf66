// Opens .gradtrace files in the workbench. No kernel is involved, and nothing in a file can be run.
import type { ILayoutRestorer, JupyterFrontEnd } from '@jupyterlab/application';
import { WidgetTracker } from '@jupyterlab/apputils';
import { ABCWidgetFactory, DocumentWidget, type DocumentRegistry } from '@jupyterlab/docregistry';
import type { LabIcon } from '@jupyterlab/ui-components';
import { Widget } from '@lumino/widgets';
import { signal } from '@preact/signals';
import { UNFINISHED } from '../model/feed';
import { isRecord } from '../model/parse';
import type { View } from '../model/selection';
import { mountWorkbench } from '../view/mount';
import { labHost } from './host';
import { OpenTrace } from './traces';

const FILE_TYPE = 'gradtrace';
const FACTORY = 'gradviz';

export function readTraceFile(text: string): OpenTrace {
  const trace = new OpenTrace();
  const reject = (why: string) => (trace.feed.problem.value = `This file cannot be shown: ${why}.`);
  const json = text.trim();
  try {
    const data: unknown = json.startsWith('{') ? JSON.parse(json) : null;
    if (isRecord(data) && 'format' in data) trace.load(data);
    else reject(json ? 'it is not a gradviz trace' : 'it is empty');
  } catch {
    reject('it is truncated or damaged');
  }
  trace.feed.stall(UNFINISHED);
  return trace;
}

class TraceFile extends Widget {
  private unmount: (() => void) | undefined;

  constructor(private readonly context: DocumentRegistry.Context) {
    super();
    this.addClass('gv-lab-panel');
    this.node.tabIndex = -1;
    void context.ready.then(() => {
      if (this.isDisposed) return;
      this.draw();
      context.model.contentChanged.connect(this.draw, this);
    });
  }

  private draw(): void {
    const trace = readTraceFile(this.context.model.toString());
    const host = labHost(trace, { view: signal<View>('findings'), fit: 'panel' });
    this.unmount = mountWorkbench(this.node, host);
  }

  override dispose(): void {
    this.unmount?.();
    super.dispose();
  }
}

class Factory extends ABCWidgetFactory<DocumentWidget<TraceFile>> {
  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<TraceFile> {
    return new DocumentWidget({ context, content: new TraceFile(context) });
  }
}

export function registerTraceFiles(
  app: JupyterFrontEnd,
  icon: LabIcon,
  restorer: ILayoutRestorer | null,
): void {
  app.docRegistry.addFileType({
    name: FILE_TYPE,
    displayName: 'gradviz trace',
    extensions: ['.gradtrace'],
    mimeTypes: ['application/json'],
    fileFormat: 'text',
    icon,
  });
  const factory = new Factory({
    name: FACTORY,
    fileTypes: [FILE_TYPE],
    defaultFor: [FILE_TYPE],
    readOnly: true,
  });
  const opened = new WidgetTracker<DocumentWidget<TraceFile>>({ namespace: 'gradviz-files' });
  factory.widgetCreated.connect((_, widget) => {
    widget.title.icon = icon;
    widget.context.pathChanged.connect(() => void opened.save(widget));
    void opened.add(widget);
  });
  app.docRegistry.addWidgetFactory(factory);
  void restorer?.restore(opened, {
    command: 'docmanager:open',
    args: ({ context }) => ({ path: context.path, factory: FACTORY }),
    name: ({ context }) => context.path,
  });
}
