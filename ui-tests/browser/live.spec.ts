import type { Locator } from '@playwright/test';
import { expect, test, type Lab } from '../support/lab';
import { cellsOf } from '../support/programs';
import { graphIn, showView } from '../support/workbench';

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

test('findings outlive a kernel that dies or is restarted', async ({ lab }) => {
  const cells = cellsOf('endless');
  const dying = `${cells.pop()}\n    if Path("die").exists():\n        Path("die").unlink()\n        __import__("os")._exit(1)`;
  await lab.open([...cells, dying]);
  await lab.showSidebar();
  await lab.write('poison');
  await lab.runAll();
  await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();

  await lab.write('die');
  await lab.confirm('Ok');
  for (const workbench of [lab.sidebar, lab.output]) {
    await expect(workbench.getByRole('status')).toHaveText(/^Kernel (died|restarted)$/);
    await expect(workbench.getByRole('article', NONFINITE)).toBeVisible();
  }
  const saved = JSON.stringify(await lab.save());
  expect(saved).toContain('"kind":"nonfinite"');
  expect(saved).toContain('error[nonfinite]');

  await lab.runAll();
  await expect(lab.sidebar.getByRole('status')).toHaveText('Running');
  await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();
  await lab.start('notebook:restart-kernel');
  await lab.confirm('Confirm Kernel Restart');
  await expect(lab.sidebar.getByRole('status')).toHaveText(/^(Kernel restarted|Interrupted)$/);
  await expect(lab.sidebar.getByRole('article', NONFINITE)).toBeVisible();
  await expect(
    lab.sidebar.getByRole('combobox', { name: 'Trace' }).getByRole('option'),
  ).toHaveCount(2);
});
