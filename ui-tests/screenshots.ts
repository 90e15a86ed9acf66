// Regenerates docs/images from real runs in JupyterLab: `npm run screenshots`.
import path from 'node:path';
import { expect, test, type Lab } from './support/lab';
import { cellsOf } from './support/programs';
import { graphIn, showView } from './support/workbench';

const image = (name: string) => ({ path: path.join(__dirname, `../docs/images/${name}.png`) });

test.use({ viewport: { width: 1400, height: 900 } });

async function run(lab: Lab, program: string): Promise<void> {
  await lab.open(cellsOf(program));
  await lab.showSidebar();
  await lab.runAll();
  await expect(lab.sidebar.getByRole('status')).toHaveText(/Failed|Finished/);
}

async function inMainArea(lab: Lab) {
  await lab.page.setViewportSize({ width: 1200, height: 760 });
  await lab.page.sidebar.close('right');
  await lab.finish('gradviz:open-in-main-area');
  return lab.page.getByRole('region', { name: 'gradviz workbench' });
}

test('workbench', async ({ lab, page }) => {
  await page.setViewportSize({ width: 1400, height: 1020 });
  await run(lab, 'next_word_lstm');
  await showView(lab.sidebar, 'Versions');
  await lab.output
    .getByRole('button', { name: /^Cell 3/ })
    .first()
    .click();
  await graphIn(lab.output);
  await lab.editor(2).evaluate((editor) => editor.closest('.jp-Cell')?.scrollIntoView());
  await page.mouse.move(0, 0);
  await page.screenshot(image('workbench'));
});

test('NaN path', async ({ lab }) => {
  await run(lab, 'speech_ctc_padded');
  const workbench = await inMainArea(lab);
  await showView(workbench, 'NaN path');
  await workbench.screenshot(image('nan-path'));
});

test('gradients', async ({ lab, page }) => {
  await page.theme.setDarkTheme();
  await run(lab, 'transformer');
  const workbench = await inMainArea(lab);
  await showView(workbench, 'Gradients');
  await workbench.screenshot(image('gradients'));
});

test('health', async ({ lab }) => {
  await run(lab, 'spent_schedule');
  const workbench = await inMainArea(lab);
  await lab.page.setViewportSize({ width: 1200, height: 900 });
  await showView(workbench, 'Gradients');
  await workbench.screenshot(image('health'));
});

test('fix', async ({ lab, page }) => {
  await run(lab, 'next_word_lstm');
  const workbench = await inMainArea(lab);
  await page.setViewportSize({ width: 1300, height: 1300 });
  const fix = workbench.getByRole('region', { name: /^Fix: / }).first();
  await fix.getByRole('button', { name: 'Verify…' }).click();
  await fix.getByRole('button', { name: 'Run and verify' }).click();
  await expect(fix).toContainText('Resolved', { timeout: 120_000 });
  await fix.screenshot(image('fix'));
});
