import type { JupyterFrontEnd } from '@jupyterlab/application';
import { Notification } from '@jupyterlab/apputils';
import type { ICellModel } from '@jupyterlab/cells';
import { PageConfig } from '@jupyterlab/coreutils';
import type { FileEditor } from '@jupyterlab/fileeditor';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { findLine, placeName, spanOf } from '../model/places';
import type { Place } from '../model/trace';

interface Opened {
  revealed: Promise<void>;
  content: FileEditor;
  context: { save: () => Promise<void> };
}

const linesOf = (cell: ICellModel) => cell.sharedModel.getSource().split('\n');

/** By id. A cell that ran before gradviz was loaded may have none, and is known by its text. */
export function cellHolding(panel: NotebookPanel, place: Place): ICellModel | undefined {
  if (place.file !== null) return undefined;
  const cells = [...panel.context.model.cells].filter(({ type }) => type === 'code');
  const byId = cells.find(({ id }) => id === place.cell_id);
  if (byId) return byId;
  const alike = cells.filter((cell) => findLine(linesOf(cell), place) !== null);
  const ranAs = ({ sharedModel }: ICellModel) =>
    'execution_count' in sharedModel ? sharedModel.execution_count : null;
  return alike.length === 1 ? alike[0] : alike.find((cell) => ranAs(cell) === place.cell);
}

export async function goTo(app: JupyterFrontEnd, panel: NotebookPanel | null, place: Place) {
  const editor =
    place.file === null
      ? await openCell(app, panel, place)
      : (await openDocument(app, place.file, true))?.content.editor;
  if (!editor) {
    const why =
      place.file === null
        ? 'That cell is no longer in the notebook'
        : `JupyterLab cannot open ${place.file}`;
    Notification.warning(`${why}.`, { autoClose: 5000 });
    return;
  }
  const found = findLine(editor.model.sharedModel.getSource().split('\n'), place);
  if (found === null) {
    Notification.info(`${placeName(place)} has changed since the trace.`, { autoClose: 5000 });
  }
  const line = Math.max(Math.min(found ?? place.line ?? 1, editor.lineCount), 1) - 1;
  // A cursor, because with the span selected one stray key would delete it.
  const position = { line, column: found === null ? 0 : spanOf(place).from };
  editor.focus();
  editor.setCursorPosition(position);
  editor.revealPosition(position);
}

async function openCell(app: JupyterFrontEnd, panel: NotebookPanel | null, place: Place) {
  const model = panel && !panel.isDisposed && cellHolding(panel, place);
  const cell = model && panel.content.widgets.find((widget) => widget.model === model);
  if (!cell) return null;
  app.shell.activateById(panel.id);
  const notebook = panel.content;
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell);
  cell.inputHidden = false;
  // An off-screen cell has no editor until it has been scrolled to.
  await notebook.scrollToCell(cell);
  await cell.ready;
  notebook.mode = 'edit';
  return cell.editor;
}

export async function openDocument(
  app: JupyterFrontEnd,
  file: string,
  activate: boolean,
): Promise<Opened | null> {
  const path = file.replaceAll('\\', '/');
  // The server shortens its root to ~/…, so the root is sought inside the path.
  const root = `${PageConfig.getOption('serverRoot')
    .replaceAll('\\', '/')
    .replace(/^~|\/$/g, '')}/`;
  const at = path.indexOf(root);
  if (at < 0) return null;
  const relative = path.slice(at + root.length);
  try {
    await app.serviceManager.contents.get(relative, { content: false });
  } catch {
    return null;
  }
  const opened = (await app.commands.execute('docmanager:open', {
    path: relative,
    factory: 'Editor',
    options: { activate },
  })) as Opened | undefined;
  await opened?.revealed;
  return opened ?? null;
}
