import type { Locator } from '@playwright/test';
import { expect, test, type Lab } from '../support/lab';
import { cellsOf } from '../support/programs';
import { downloadFrom, graphIn, showView } from '../support/workbench';

const NONFINITE = { name: 'error: nonfinite' };

async function stepsIn(workbench: Locator): Promise<number> {
  const text = await workbench.locator('.gv-progress', { hasText: 'steps/s' }).innerText();
  return parseInt(text.replaceAll(',', ''));
}

/** Waits for enough further steps that a full snapshot has arrived too. */
async function trainsOn(workbench: Locator): Promise<void> {
  const before = await stepsIn(workbench);
  await expect.poll(() => stepsIn(workbench)).toBeGreaterThan(before + 50);
}

async function startTraining(lab: Lab): Promise<void> {
  await lab.open(cellsOf('endless'));
  await lab.showSidebar();
  await lab.runAll();
  await expect(lab.sidebar.getByRole('status')).toHaveText('Running');
}

test('views follow a running cell, keep what the user set, and show a finding at once', async ({
  lab,
}) => {
  await startTraining(lab);
  await showView(lab.sidebar, 'Graph');
  const graph = await graphIn(lab.sidebar);
  const encoder = graph.getByRole('button', { name: /^model\.encoder(, \d+ operations.*)?$/ });
  await encoder.click();
  await expect(encoder).toHaveAttribute('aria-expanded', 'false');
  await graph.getByRole('button', { name: /^model\.head/ }).click();
  await lab.sidebar.getByRole('button', { name: 'Zoom in' }).click();
  const camera = await graph.locator('.gv-stage').getAttribute('transform');

  await trainsOn(lab.output);
  await expect(graph.locator('.gv-stage')).toHaveAttribute('transform', camera ?? '');
  await expect(encoder).toHaveAttribute('aria-expanded', 'false');
  await expect(graph.getByRole('button', { pressed: true })).toHaveAccessibleName(/^model\.head/);

  await lab.write('poison');
  await expect(lab.sidebar.getByRole('img', { name: '1 finding' })).toBeVisible();
  await expect(graph.getByRole('button', { pressed: true })).toHaveAccessibleName(/^model\.head/);
  await lab.output.getByRole('article', NONFINITE).getByRole('button').click();
  await expect(lab.output.getByRole('article', NONFINITE)).toContainText('torch.log(');
  await expect(lab.output.getByRole('status')).toHaveText('Running');

  await showView(lab.output, 'Gradients');
  await lab.finish('notebook:interrupt-kernel');
  await expect(lab.sidebar.getByRole('status')).toHaveText('Interrupted');
  await expect(lab.notebook.getByText('KeyboardInterrupt', { exact: true }).first()).toBeAttached();
  await expect(lab.output.getByRole('tab', { selected: true })).toHaveText('Gradients');
});

test('the cell and the sidebar pick a run up again after a page reload', async ({ lab, page }) => {
  await startTraining(lab);
  await lab.write('poison');
  await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();

  page.on('dialog', (dialog) => void dialog.accept());
  await page.reload();
  await lab.reopen();
  await lab.showSidebar();
  await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();
  await expect(lab.output.getByRole('article', NONFINITE)).toBeVisible();
  await trainsOn(lab.output);
  await lab.write('stop');
  await expect(lab.sidebar.getByRole('status')).toHaveText('Finished');
  await expect(
    lab.notebook.getByRole('region', { name: 'Gradient trace' }).getByRole('status'),
  ).toHaveText(['Finished']);
  await expect.poll(async () => JSON.stringify(await lab.save())).toContain('error[nonfinite]');
});

test('findings outlive a kernel that dies or is restarted', async ({ lab, page }) => {
  const cells = cellsOf('endless');
  const dying = `${cells.pop()}
    if Path("clear").exists():
        __import__("IPython").display.clear_output()
    if Path("die").exists():
        Path("die").unlink()
        __import__("os")._exit(1)`;
  const diesWithItsFinding = async () => {
    await lab.write('die');
    await lab.confirm('Ok');
    for (const workbench of [lab.sidebar, lab.output]) {
      await expect(workbench.getByRole('status')).toHaveText('Kernel died');
      await expect(workbench.getByRole('article', NONFINITE)).toBeVisible();
    }
    const saved = JSON.stringify(await lab.save());
    expect(saved).toContain('"kind":"nonfinite"');
    expect(saved).toContain('error[nonfinite]');
  };
  const runsAgain = async () => {
    await lab.runAll();
    await expect(lab.sidebar.getByRole('status')).toHaveText('Running');
    await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();
  };
  await lab.open([...cells, dying]);
  await lab.showSidebar();
  await lab.write('poison');
  await runsAgain();
  await diesWithItsFinding();

  await test.step('an exported page says so too', async () => {
    const file = await downloadFrom(lab.output.getByRole('button', { name: 'Export as HTML' }));
    const offline = await page.context().newPage();
    await offline.goto(`file://${file}`);
    await expect(offline.getByRole('status')).toHaveText('Kernel died');
    await offline.close();
  });

  await test.step('also in a cell that keeps clearing its output', async () => {
    await lab.write('clear');
    await runsAgain();
    await expect(lab.output).toBeHidden();
    await diesWithItsFinding();
    await lab.write('died.ipynb', JSON.stringify(await lab.save()));

    await runsAgain();
    await expect(lab.output).toBeHidden();
    // An autosave, and then the whole machine goes down.
    await lab.write('crashed.ipynb', JSON.stringify(await lab.save()));
    await lab.start('notebook:restart-kernel');
    await lab.confirm('Confirm Kernel Restart');
    for (const workbench of [lab.sidebar, lab.output]) {
      await expect(workbench.getByRole('status')).toHaveText(/^(Kernel restarted|Interrupted)$/);
      await expect(workbench.getByRole('article', NONFINITE)).toBeVisible();
    }
    await expect(
      lab.sidebar.getByRole('combobox', { name: 'Trace' }).getByRole('option'),
    ).toHaveText([/restarted|interrupted/, /kernel died/, /kernel died/]);
  });

  await test.step('a reopened notebook says that its run died', async () => {
    await lab.save();
    await lab.finish('application:close-all');
    await page.goto('?reset');
    for (const [name, kernel, status] of [
      ['died.ipynb', false, 'Kernel died'],
      ['crashed.ipynb', true, 'Kernel gone'],
    ] as const) {
      await lab.reopen({ name, kernel });
      expect(await lab.output.getByRole('status').innerText()).not.toBe('Running');
      await expect(lab.output.getByRole('status')).toHaveText(status);
      await expect(lab.output.getByRole('article', NONFINITE)).toBeVisible();
    }
  });
});

test('two notebooks on one kernel keep their own traces, whenever they are opened', async ({
  lab,
  page,
}) => {
  // As in a duplicate, both have the same cells with the same ids.
  const cells = cellsOf('endless');
  const kept = { output_type: 'stream', name: 'stdout', text: 'results of the copy' };
  const listed = lab.sidebar.getByRole('combobox', { name: 'Trace' }).getByRole('option');
  const copyIsUntouched = async () => {
    await lab.reopen({ name: 'copy.ipynb' });
    await expect(lab.sidebar).toContainText('Find out why training broke');
    await expect(lab.notebook.getByText(kept.text)).toBeAttached();
    await expect(lab.notebook.locator('.gv-workbench, .gv-mark-culprit')).toHaveCount(0);
  };
  await lab.open(cells);
  await lab.open([...cells.slice(0, -1), { source: cells.at(-1) ?? '', outputs: [kept] }], {
    name: 'copy.ipynb',
    kernel: await lab.kernelId(),
  });
  await lab.showSidebar();
  await lab.reopen();
  await lab.write('poison');
  await lab.runAll();
  await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();
  await copyIsUntouched();

  await test.step('after a reload, the run returns to the notebook that started it', async () => {
    page.on('dialog', (dialog) => void dialog.accept());
    // The address names a notebook, which a plain reload would bring to the front at any moment.
    await page.goto('?reset');
    await lab.reopen({ name: 'copy.ipynb' });
    await lab.reopen();
    await lab.showSidebar();
    await expect(lab.output.getByRole('article', NONFINITE)).toBeVisible();
    await trainsOn(lab.output);
    await copyIsUntouched();
  });

  await test.step('a run that ends while its notebook is closed is not taken for dead', async () => {
    await lab.reopen();
    expect(JSON.stringify(await lab.save())).toContain('"status":"running"');
    await lab.finish('application:close');
    await lab.reopen({ name: 'copy.ipynb' });
    await lab.write('stop');
    await lab.runAll();
    await expect(lab.output.getByRole('status')).toHaveText('Finished');
    await expect(listed).toHaveText([/^Cell 6/]);

    await lab.reopen();
    await expect(lab.output.getByRole('status')).toHaveText('Finished');
    await expect(listed).toHaveText([/^Cell 3 /]);
    await expect
      .poll(async () => JSON.stringify(await lab.save()))
      .toContain('"status":"finished"');
  });
});
