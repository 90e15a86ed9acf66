import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from '@jupyterlab/application';
import { ICommandPalette, WidgetTracker } from '@jupyterlab/apputils';
import { IEditorExtensionRegistry } from '@jupyterlab/codemirror';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { LabIcon } from '@jupyterlab/ui-components';
import { effect } from '@preact/signals';
import iconMarkup from '../../style/icon.svg';
import { serveGoTo } from '../view/goTo';
import { adoptStyles } from '../view/mount';
import { createFixControls, type ControlsInTrace } from './fixes/controls';
import { shareKeys } from './keys';
import { markNotebook, registerMarks } from './marks';
import { Notebooks } from './Notebooks';
import { goTo } from './places';
import { rendererFactory } from './renderer';
import { followSettings } from './settings';
import { traceCell, traceDeeply } from './traceCell';
import { registerTraceFiles } from './traceFile';
import { TracePanel } from './TracePanel';

const PLUGIN_ID = 'jupyterlab-gradviz:plugin';
const TRACE_CELL = 'gradviz:trace-cell';
const SHOW_SIDEBAR = 'gradviz:show-sidebar';
const OPEN_IN_MAIN_AREA = 'gradviz:open-in-main-area';

const icon = new LabIcon({ name: 'gradviz:icon', svgstr: iconMarkup });

function nameAfterNotebook(panel: TracePanel, { active }: Notebooks): void {
  const stop = effect(() => {
    const name = active.value?.name.value.replace(/\.ipynb$/, '');
    panel.title.label = name ? `gradviz: ${name}` : 'gradviz';
  });
  panel.disposed.connect(() => stop());
}

function addPanels(
  app: JupyterFrontEnd,
  notebooks: Notebooks,
  controlsIn: ControlsInTrace,
  restorer: ILayoutRestorer | null,
) {
  const { commands, shell } = app;
  const makePanel = (id: string, label: string, openInMainArea?: () => void) => {
    const panel = new TracePanel({
      label,
      active: notebooks.active,
      goTo: (notebook, place) => void goTo(app, notebook.panel, place),
      controlsIn,
      contents: app.serviceManager.contents,
      traceCell: () => void commands.execute(TRACE_CELL),
      openInMainArea,
    });
    panel.id = id;
    panel.title.icon = icon;
    panel.title.caption = 'gradviz';

    return panel;
  };

  const sidebar = makePanel(
    'gradviz-sidebar',
    'gradviz sidebar',
    () => void commands.execute(OPEN_IN_MAIN_AREA),
  );
  shell.add(sidebar, 'right', { rank: 900, type: 'gradviz' });
  restorer?.add(sidebar, sidebar.id);
  commands.addCommand(SHOW_SIDEBAR, {
    label: 'Show gradviz Sidebar',
    execute: () => shell.activateById(sidebar.id),
  });

  const opened = new WidgetTracker<TracePanel>({ namespace: 'gradviz' });
  commands.addCommand(OPEN_IN_MAIN_AREA, {
    label: 'Open gradviz in the Main Area',
    execute: async () => {
      let panel = opened.currentWidget;
      if (!panel) {
        panel = makePanel('gradviz-workbench', 'gradviz workbench');
        nameAfterNotebook(panel, notebooks);
        panel.title.closable = true;
        await opened.add(panel);
      }
      if (!panel.isAttached) shell.add(panel, 'main');
      shell.activateById(panel.id);
    },
  });
  void restorer?.restore(opened, { command: OPEN_IN_MAIN_AREA, name: () => 'workbench' });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: 'Shows gradviz traces in outputs, in a sidebar and in the editor.',
  autoStart: true,
  requires: [INotebookTracker, IRenderMimeRegistry, IEditorExtensionRegistry],
  optional: [ISettingRegistry, ICommandPalette, ILayoutRestorer],
  activate(
    app,
    tracker: INotebookTracker,
    renderers: IRenderMimeRegistry,
    editors: IEditorExtensionRegistry,
    registry: ISettingRegistry | null,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
  ) {
    adoptStyles(document);
    shareKeys();
    registerMarks(editors);
    const notebooks = new Notebooks(tracker, markNotebook);
    serveGoTo((place, origin) => void goTo(app, notebooks.around(origin), place));
    const controlsIn = createFixControls(app);
    renderers.addFactory(
      rendererFactory({
        controlsAt: (trace, output) => controlsIn(trace, () => notebooks.around(output)),
        traceDeeply: (trace, output) => void traceDeeply(notebooks.around(output), trace),
        onUse: (trace, output) => notebooks.choose(trace, output),
      }),
    );
    addPanels(app, notebooks, controlsIn, restorer);
    registerTraceFiles(app, icon, restorer);

    app.commands.addCommand(TRACE_CELL, {
      label: ({ toolbar }) => (toolbar ? '' : 'Trace Gradients in Current Cell'),
      caption: 'Run this cell and trace its gradients',
      icon: ({ isPalette }) => (isPalette ? undefined : icon),
      isEnabled: () => tracker.activeCell?.model.type === 'code',
      execute: () => tracker.currentWidget && traceCell(tracker.currentWidget),
    });
    tracker.activeCellChanged.connect(() => app.commands.notifyCommandChanged(TRACE_CELL));
    for (const command of [TRACE_CELL, SHOW_SIDEBAR, OPEN_IN_MAIN_AREA]) {
      palette?.addItem({ command, category: 'gradviz', args: { isPalette: true } });
    }
    registry?.load(PLUGIN_ID).then(followSettings, console.error);
  },
};

export default plugin;
