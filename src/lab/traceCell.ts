import { Dialog, showDialog } from '@jupyterlab/apputils';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';

const HOW_TO_INSTALL =
  'Install the package jupyterlab-gradviz in this kernel’s environment: run ' +
  '“%pip install PATH” in a cell, where PATH is its wheel or a copy of its repository. ' +
  'The package named “gradviz” on PyPI is unrelated.';

async function explain(title: string, body: string): Promise<void> {
  await showDialog({ title, body, buttons: [Dialog.okButton()] });
}

/** Calls a function of gradviz.notebook, binding no name in the user's namespace. Says why if it fails. */
export async function callGradviz(
  { sessionContext }: NotebookPanel,
  call: string,
): Promise<boolean> {
  await sessionContext.ready;
  const kernel = sessionContext.session?.kernel;
  if (!kernel || (await kernel.info).language_info.name !== 'python') {
    await explain('gradviz needs a Python kernel', 'Choose one for this notebook, then try again.');
    return false;
  }
  const { content: reply } = await kernel.requestExecute({
    code: `__import__("gradviz.notebook").notebook.${call}`,
    silent: true,
    stop_on_error: false,
  }).done;
  if (reply.status === 'error') {
    const missing = reply.ename === 'ModuleNotFoundError' && reply.evalue.includes("'gradviz");
    await (missing
      ? explain('This kernel does not have gradviz', HOW_TO_INSTALL)
      : explain('gradviz could not start', `${reply.ename}: ${reply.evalue}`));
  }
  return reply.status === 'ok';
}

// Asking must not import gradviz into a kernel that has no use for it.
const QUESTION = '__import__("sys").modules["gradviz.notebook"].traces_every_cell()';

export async function tracesEveryCell(panel: NotebookPanel): Promise<boolean> {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel || (await kernel.info).language_info.name !== 'python') return false;
  const request = { code: '', silent: true, stop_on_error: false };
  const { content } = await kernel.requestExecute({
    ...request,
    user_expressions: { on: QUESTION },
  }).done;
  // A cell that fails takes the requests behind it along.
  if (content.status !== 'ok' && content.status !== 'error') return tracesEveryCell(panel);
  const answers = content.status === 'ok' ? content.user_expressions : {};
  return (
    (answers.on as { data?: Record<string, string> } | undefined)?.data?.['text/plain'] === 'True'
  );
}

/** Runs the active cell as if it began with %%gradtrace, and leaves its text alone. */
export async function traceCell(panel: NotebookPanel): Promise<void> {
  const { sessionContext, content: notebook } = panel;
  const cell = notebook.activeCell;
  // An empty cell is never sent, so the cell after it would be traced instead.
  if (cell?.model.type !== 'code' || cell.model.sharedModel.getSource().trim() === '') return;
  if (!(await callGradviz(panel, 'trace_next_cell()')) || cell.isDisposed) return;
  await NotebookActions.runCells(notebook, [cell], sessionContext);
}
