import { readFileSync } from 'node:fs';
import path from 'node:path';
import { test as plain, type Locator, type Page } from '@playwright/test';
import { expect, SETTINGS, test, type Lab } from '../support/lab';
import { cellsOf } from '../support/programs';
import { graphIn, openPage, showView } from '../support/workbench';

// Cells that are out of view stay in the page.
test.use({
  mockSettings: {
    ...SETTINGS,
    '@jupyterlab/notebook-extension:tracker': { windowingMode: 'none' },
  },
});

const rowNames = (view: Locator) => view.getByRole('treegrid').getByRole('rowheader');
const row = (view: Locator, name: string) =>
  view.getByRole('row').filter({ has: view.page().getByRole('rowheader', { name, exact: true }) });

/** The colour that most of a plot's solid pixels have, or null if it is blank. */
function inkOf(plot: Locator) {
  return plot.locator('canvas').evaluate((canvas: HTMLCanvasElement) => {
    if (canvas.width === 0) return null;
    const image = canvas.getContext('2d')?.getImageData(0, 0, canvas.width, canvas.height);
    const counts = new Map<number, number>();
    for (const pixel of new Uint32Array(image?.data.buffer ?? new ArrayBuffer(0))) {
      if (pixel >>> 24 === 255) counts.set(pixel, (counts.get(pixel) ?? 0) + 1);
    }
    return [...counts].sort((a, b) => b[1] - a[1])[0]?.[0] ?? null;
  });
}

/** Every range has its upper end at the same place in its cell. */
async function rangesLineUp(view: Locator) {
  const offsets = await view.locator('.gv-range').evaluateAll((ranges) =>
    ranges.map((range) => {
      const [whole, end] = [range, range.children[1]].map((each) => each?.getBoundingClientRect());
      return whole && end && [end.x - whole.x, end.y - whole.y].map(Math.round).join();
    }),
  );
  expect(offsets.length).toBeGreaterThan(64);
  expect(new Set(offsets).size).toBe(1);
}

async function everyLayerIsThere(view: Locator, page: Page) {
  await expect(view).toContainText('130 layers');
  await expect(rowNames(view)).toHaveCount(1 + 65);
  await rangesLineUp(view);
  const smallest = view.getByRole('listitem').filter({ hasText: 'Smallest gradient' });
  await expect(smallest.getByRole('button')).toHaveText('model.blocks[41].up');

  await view.getByRole('columnheader', { name: /^Dead/ }).getByRole('button').click();
  await expect(view.getByRole('row').nth(1)).toHaveText(/^model\.blocks\[7\]\.up.*88%$/);
  await view
    .getByRole('columnheader', { name: /^Gradient/ })
    .getByRole('button')
    .click();
  await expect(rowNames(view).first()).toHaveText('model.blocks[41].up');
  await view.getByRole('button', { name: /^Show more/ }).click();
  await expect(rowNames(view)).toHaveCount(130);
  await view.getByRole('button', { name: 'Model order' }).click();

  await view.getByRole('searchbox').fill('blocks.6.');
  await expect(rowNames(view)).toHaveText(['model.blocks[6].up', 'model.blocks[6].down']);
  await smallest.getByRole('button').click();
  await expect(view.getByRole('row', { selected: true })).toBeFocused();
  await expect(view.getByRole('region', { name: 'Layer details' })).toContainText('[41].up');

  for (const key of ['ArrowLeft', 'ArrowLeft', 'ArrowDown', 'ArrowRight', 'ArrowRight', 'Enter']) {
    await page.keyboard.press(key);
  }
  await expect(rowNames(view)).toHaveCount(1 + 65 + 2);
  await expect(view.getByRole('img', { name: 'model.blocks[42].up by step' })).toBeVisible();
}

async function aRowLeadsOn(view: Locator, workbench: Locator, page: Page) {
  await page.keyboard.press('Tab');
  await page.keyboard.press('Enter');
  await expect(page.getByText(/^Ln 11, Col/)).toBeVisible();
  await view.getByRole('button', { name: 'Show in graph' }).click();
  await graphIn(workbench);
  const node = workbench.getByRole('region', { name: 'Node details' });
  await expect(node).toContainText('model.blocks[42].up');
  await showView(workbench, 'Gradients');
  await expect(view.getByRole('img', { name: 'model.blocks[42].up by step' })).toBeAttached();
}

async function eachLossHasACurve(view: Locator) {
  const figures = view.getByRole('region', { name: 'Objectives' }).getByRole('figure');
  await expect(figures).toHaveText([
    /^critic_loss Cell \d, line 8 1[01](\.\d)? at step/,
    /^maker_loss Cell \d, line 12 0\.\d+ at step/,
    /^Learning rate for_critic0\.004for_maker0\.001/,
  ]);
  // The maker's graph is older than the critic's updates, and detaching it would end its learning.
  await expect(view).toContainText('Gradients reach back');
  await expect(view).not.toContainText(/detach/i);
  await view.getByRole('slider', { name: 'Step' }).press('ArrowLeft');
  await view.getByRole('slider', { name: 'Step' }).press('ArrowLeft');
  await expect(view.getByRole('treegrid')).not.toContainText('none');
}

async function plotsFollowTheTheme(lab: Lab, plot: Locator) {
  const light = await inkOf(plot);
  expect(light).not.toBeNull();
  await lab.page.theme.setDarkTheme();
  await expect.poll(async () => [null, light].includes(await inkOf(plot))).toBe(false);
  await expect(plot.locator('canvas')).toBeVisible();
}

async function marksAndTermsAreShown(view: Locator) {
  const marks = view.getByRole('list', { name: 'Marks' });
  await expect(marks).toContainText('nonfinite, from step 12');
  await expect(row(view, 'net[2]')).toContainText('NaN/Inf');
  await marks.getByRole('listitem').filter({ hasText: 'spike' }).getByRole('button').click();
  await expect(view.getByRole('figure').first()).toContainText(/[\d,]{3,} at step 6/);
  await expect(row(view, 'net[2]')).not.toContainText('NaN/Inf');
  const terms = view.getByRole('table', { name: 'Terms of the loss' });
  await expect(terms.getByRole('rowheader')).toHaveText([/^fit .*line 5/, /^decay .*line 6/]);
}

test('a deep model, a GAN and a broken run, each in its output', async ({ lab, page }) => {
  const [load = '', ...stack] = cellsOf('deep_stack');
  const spike = cellsOf('spike').map((cell) => cell.replace('%%gradtrace', '%%gradtrace --deep'));
  await lab.open([load, ...stack, ...cellsOf('gan').slice(1), ...spike.slice(1)]);
  await lab.runAll();
  const gradientsOf = async (cell: number) => {
    const workbench = lab.notebook
      .locator(`.jp-Cell[data-windowed-list-index="${cell}"]`)
      .getByRole('region', { name: 'Gradient trace' });
    await expect(workbench.getByRole('status')).toHaveText('Finished');
    return { workbench, view: await showView(workbench, 'Gradients') };
  };

  await marksAndTermsAreShown((await gradientsOf(6)).view);
  const stacked = await gradientsOf(2);
  await test.step('every layer, and the smallest gradient', () =>
    everyLayerIsThere(stacked.view, page));
  await test.step('a row leads to its line and node', () =>
    aRowLeadsOn(stacked.view, stacked.workbench, page));
  const { view } = await gradientsOf(4);
  await test.step('a curve for each loss of a GAN', () => eachLossHasACurve(view));
  await test.step('the theme changes', () =>
    plotsFollowTheTheme(lab, view.getByRole('img').first()));
});

plain('a trace of format 1 has its layers, in a page as narrow as a sidebar', async ({ page }) => {
  const sample = path.join(__dirname, '../../tests/samples/format-1.gradtrace');
  await page.setViewportSize({ width: 250, height: 700 });
  const trace: unknown = JSON.parse(readFileSync(sample, 'utf8'));
  const view = await showView(await openPage(page, trace), 'Gradients');
  await expect.poll(() => inkOf(view.getByRole('img', { name: 'Loss by step' }))).not.toBeNull();
  await expect(view.getByRole('columnheader')).toHaveText([/^Layer/, /^Gradient/, /^Update/]);
  expect(await view.evaluate((panel) => panel.scrollWidth - panel.clientWidth)).toBe(0);
});
