import { Dialog, showDialog } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { OpenTrace } from './traces';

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

/** Whether a function of gradviz.notebook returns true. False where gradviz is not at work. */
export async function askKernel(panel: NotebookPanel, call: string): Promise<boolean> {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel || (await kernel.info).language_info.name !== 'python') return false;
  // Asking must not import gradviz into a kernel that has no use for it.
  const answer = `(lambda it: it and it.${call})(__import__("sys").modules.get("gradviz.notebook"))`;
  const request = { code: '', silent: true, stop_on_error: false, user_expressions: { answer } };
  const { content } = await kernel.requestExecute(request).done;
  // A cell that fails takes the requests behind it along.
  if (content.status !== 'ok' && content.status !== 'error') return askKernel(panel, call);
  const answers = content.status === 'ok' ? content.user_expressions : {};
  const { data } = (answers.answer ?? {}) as { data?: Record<string, string> };
  if (!data) throw new Error(`The kernel could not answer ${call}.`);
  return data['text/plain'] === 'True';
}

export function tracesEveryCell(panel: NotebookPanel): Promise<boolean> {
  return askKernel(panel, 'traces_every_cell()').catch(() => false);
}

/** Runs the active cell as if it began with %%gradtrace, and leaves its text alone. */
export function traceCell(panel: NotebookPanel): Promise<void> {
  return runTraced(panel, panel.content.activeCell, 'trace_next_cell()');
}

/** Runs a trace's cell again, as if it began with %%gradtrace --deep. */
export async function traceDeeply(panel: NotebookPanel | null, { feed }: OpenTrace): Promise<void> {
  const id = feed.trace.peek()?.cell_id;
  const cell = panel?.content.widgets.find(({ model }) => model.id === id);
  await (panel && cell
    ? runTraced(panel, cell, 'trace_next_cell(deep=True)')
    : explain('That cell is no longer in the notebook', 'Put %%gradtrace --deep on another.'));
}

async function runTraced(panel: NotebookPanel, cell: Cell | null, arm: string): Promise<void> {
  const { sessionContext, content: notebook } = panel;
  // An empty cell is never sent, so the cell after it would be traced instead.
  if (cell?.model.type !== 'code' || cell.model.sharedModel.getSource().trim() === '') return;
  if (!(await callGradviz(panel, arm)) || cell.isDisposed) return;
  await NotebookActions.runCells(notebook, [cell], sessionContext);
}
