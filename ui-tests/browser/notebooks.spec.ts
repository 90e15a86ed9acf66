import { chain, times } from '../support/graphs';
import { expect, MIME_TYPE, SETTINGS, test } from '../support/lab';
import { cellsOf, traceOf } from '../support/programs';
import { downloadFrom, graphIn, showView } from '../support/workbench';

const savedCell = (trace: unknown, source = 'train()') => ({
  source,
  outputs: [{ output_type: 'display_data', metadata: {}, data: { [MIME_TYPE]: trace } }],
});

test('a reopened notebook shows everything with no kernel, trusted or not', async ({
  lab,
  page,
}) => {
  await lab.open(cellsOf('stateful_autoencoder'));
  await lab.runAll();
  await expect(lab.output.getByRole('status')).toHaveText('Failed');
  // The live view learns of the end before the cell's saved output does.
  await expect.poll(async () => JSON.stringify(await lab.save())).toContain('"status":"failed"');
  await expect.poll(async () => JSON.stringify(await lab.save())).toContain('"ename"');
  // A changed copy no longer matches the signature that made the original trusted.
  const saved = JSON.stringify(await lab.save());
  await lab.write(
    'untrusted.ipynb',
    saved
      .replaceAll('"trusted":true', '"trusted":false')
      .replace('manual_seed(0)', 'manual_seed(1)'),
  );
  await lab.finish('application:close-all');
  await page.kernel.shutdownAll();
  // A fresh page remembers nothing of the run.
  await page.goto('?reset');
  await lab.showSidebar();

  for (const name of ['training.ipynb', 'untrusted.ipynb']) {
    await lab.reopen({ name, kernel: false });
    await expect(lab.notebook.getByText('No Kernel')).toBeAttached();
    await expect(lab.sidebar.getByRole('article', { name: 'error: graph-reused' })).toBeVisible();
    await lab.sidebar
      .getByRole('button', { name: /^Cell 3/ })
      .first()
      .click();
    const graph = await graphIn(lab.output);
    for (const carrier of ['wide_state', 'narrow_state', 'restore_state']) {
      await expect(graph.locator('.gv-edge-carrier').filter({ hasText: carrier })).toHaveCount(1);
    }
  }
});

test('the sidebar follows the active notebook, and opens in the main area', async ({
  lab,
  page,
}) => {
  await lab.showSidebar();
  await expect(lab.sidebar).toContainText('Open a notebook');
  await lab.open([savedCell(traceOf('next_word_lstm'))], { name: 'lstm.ipynb', kernel: false });
  await expect(lab.sidebar.getByRole('article', { name: 'error: inplace-modified' })).toBeVisible();
  await lab.open([savedCell(traceOf('stateful_autoencoder'))], {
    name: 'other.ipynb',
    kernel: false,
  });
  await expect(lab.sidebar.getByRole('article', { name: 'error: graph-reused' })).toBeVisible();
  await page.getByRole('tab', { name: 'lstm.ipynb' }).click();
  await expect(lab.sidebar.getByRole('article', { name: 'error: inplace-modified' })).toBeVisible();

  await lab.sidebar.getByRole('button', { name: 'Open in the main area' }).click();
  const main = page.getByRole('region', { name: 'gradviz workbench' });
  await expect(page.getByRole('tab', { name: 'gradviz: lstm' })).toBeVisible();
  await expect(lab.sidebar.getByText('lstm.ipynb')).toBeVisible();
  await (await graphIn(main)).getByRole('button', { name: /cause$/ }).click();
  await lab.sidebar.getByRole('tab', { name: 'Graph' }).click();
  await expect(lab.sidebar.getByRole('region', { name: 'Node details' })).toBeVisible();

  const exported = await downloadFrom(main.getByRole('button', { name: 'Export as HTML' }));
  const offline = await page.context().newPage();
  await offline.goto(`file://${exported}`);
  await expect(offline.getByRole('article', { name: 'error: inplace-modified' })).toBeVisible();
  await graphIn(offline.getByRole('region', { name: 'Gradient trace' }));
  await offline.close();

  await test.step('every cell keeps its marks, and the sidebar follows the output in use', async () => {
    const blaming = (source: string, index: number) => {
      const culprit = { cell_id: `cell-${index}`, line: 1, source };
      const findings = [{ id: 'f', kind: 'k', severity: 'error', title: `In ${source}`, culprit }];
      return savedCell(
        { format: 1, id: source, status: 'failed', started: index, findings },
        source,
      );
    };
    const stopped = savedCell({ format: 1, id: 'c', status: 'interrupted', started: 2 });
    await lab.open([...['first()', 'second()'].map(blaming), stopped], {
      name: 'marks.ipynb',
      kernel: false,
    });
    await expect(lab.notebook.locator('.gv-mark-culprit')).toHaveText(['first()', 'second()']);
    await expect(lab.sidebar.getByRole('option').first()).toHaveText(/^Trace · interrupted · /);
    const findings = await showView(lab.sidebar, 'Findings');
    await expect(findings).toContainText('No findings before it stopped');

    await lab.notebook.getByText('In first()').click();
    await expect(lab.sidebar.getByRole('article')).toContainText('In first()');
    await expect(lab.notebook.locator('.gv-mark-culprit')).toHaveCount(2);
  });
});

test('malformed and newer traces get a message in the output and the sidebar', async ({ lab }) => {
  const malformed = { format: 1, id: 'a', status: 'failed', findings: [{ id: 'f', title: 7 }] };
  await lab.open([savedCell(malformed), savedCell({ format: 3, id: 'b' })], { kernel: false });
  await lab.showSidebar();
  await expect(lab.notebook.getByRole('alert')).toHaveText([
    /malformed: findings\/0/,
    /format 3.*Upgrade/,
  ]);
  await expect(lab.sidebar.getByRole('alert')).toContainText('format 3');
});

test('the toolbar button traces a cell without changing it, or says what to install', async ({
  lab,
  page,
}) => {
  const failing =
    'import torch\nx = torch.ones(2, requires_grad=True)\ny = x.exp()\ny.add_(1)\ny.sum().backward()';
  const hide = 'import sys\nsys.modules["gradviz"] = None';
  await lab.open([hide, 'del sys.modules["gradviz"]', failing]);
  const button = lab.notebook.getByRole('button', { name: /trace its gradients/ });

  await lab.finish('notebook:run-cell-and-select-next');
  await button.click();
  await expect(page.getByRole('dialog')).toContainText('jupyterlab-gradviz');
  await lab.confirm('Ok');

  await lab.finish('notebook:run-cell-and-select-next');
  await button.click();
  await expect(lab.output.getByRole('button', { name: /line 4$/ }).first()).toBeVisible();
  await expect(lab.editor(2)).not.toContainText('gradtrace');
  await expect(lab.editor(2).locator('.gv-mark-culprit')).toHaveText('y.add_(1)');

  await page.evaluate(async () => {
    const registry = await window.galata.getPlugin('@jupyterlab/apputils-extension:settings');
    await registry?.set('jupyterlab-gradviz:plugin', 'markEditor', false);
  });
  await expect(lab.editor(2).locator('.gv-mark-culprit')).toHaveCount(0);
});

test.describe('with a lower limit in the settings', () => {
  test.use({ mockSettings: { ...SETTINGS, 'jupyterlab-gradviz:plugin': { maxGraphNodes: 25 } } });

  test('the graph draws no more boxes than that', async ({ lab }) => {
    const graph = chain(times(60, () => [{}]));
    const focus = graph.nodes.map(({ id }) => id);
    const finding = { id: 'f', kind: 'k', severity: 'note', title: 'T', culprit: {}, graph, focus };
    const trace = { format: 1, id: 'a', status: 'finished', findings: [finding] };
    await lab.open([savedCell(trace)], { kernel: false });
    await expect((await graphIn(lab.output)).locator('.gv-box')).toHaveCount(25);
  });
});
