// The graph and the NaN path, on models of a real size.
import { readFileSync } from 'node:fs';
import path from 'node:path';
import { expect, MIME_TYPE, test } from '../support/lab';
import { cellsOf } from '../support/programs';
import { graphIn, openPage, showView } from '../support/workbench';

const SAMPLE = path.join(__dirname, '../../tests/samples/format-1.gradtrace');
const FORMAT_1 = { [MIME_TYPE]: JSON.parse(readFileSync(SAMPLE, 'utf8')) as unknown };

interface Notebook {
  cells: { outputs: { data?: Record<string, { format: number; status: string }> }[] }[];
}

test('a GPT-2 is saved whole, a ResNet is searched, and a late NaN has its step', async ({
  lab,
  page,
}) => {
  await lab.open([
    ...cellsOf('gpt2'),
    ...cellsOf('resnet').slice(1),
    ...cellsOf('late_nan').slice(1),
    { source: 'train()', outputs: [{ output_type: 'display_data', data: FORMAT_1, metadata: {} }] },
  ]);
  const run = async (cells: number) => {
    for (let cell = 0; cell < cells; cell++) await lab.finish('notebook:run-cell-and-select-next');
    await expect(lab.sidebar.getByRole('status')).toHaveText('Finished');
  };
  await lab.showSidebar();
  await lab.editor(0).click();

  await run(3);
  const saved = async () =>
    ((await lab.save()) as Notebook).cells[2]?.outputs[0]?.data?.[MIME_TYPE];
  await expect.poll(saved).toMatchObject({ format: 2, status: 'finished', blind_spots: [] });
  // A page of its own has only what was saved, and nothing from the stream.
  const reopened = await page.context().newPage();
  for (const workbench of [lab.sidebar, await openPage(reopened, await saved())]) {
    await showView(workbench, 'Graph');
    const graph = await graphIn(workbench);
    await graph.getByRole('button', { name: /^model\.h\[0–11\] ×12, 480 operations/ }).click();
    await expect(graph.getByRole('button', { name: /^model\.h\[\d+\], 40 op/ })).toHaveCount(12);
    // The graph is a tree at this level, so it is in one piece.
    const boxes = await graph.locator('.gv-box').count();
    await expect(graph.locator('.gv-edge')).toHaveCount(boxes - 1);
    await expect(workbench.getByRole('note')).toHaveCount(0);
    await expect(await showView(workbench, 'Versions')).toContainText('model.h[0].ln_1.weight');
  }
  await reopened.close();

  await run(2);
  await showView(lab.sidebar, 'Graph');
  await expect(await graphIn(lab.sidebar)).toContainText('model.layer3');
  const details = lab.sidebar.getByRole('region', { name: 'Node details' });
  for (const query of ['layer3.0.conv1', 'layer3[0].conv1']) {
    await lab.sidebar.getByRole('searchbox', { name: 'Find a node' }).fill(query);
    await page.keyboard.press('Enter');
    const found = (await graphIn(lab.sidebar)).getByRole('button', { pressed: true });
    await expect(found).toHaveAccessibleName(/^model\.layer3\[0\]\.conv1, conv2d/);
    await expect(found).toBeInViewport();
    const [input, weight] = await Promise.all(
      ['relu', 'model.layer3[0].conv1.weight'].map((name) =>
        details.getByRole('button', { name }).boundingBox(),
      ),
    );
    expect(weight?.y).toBeGreaterThan(input?.y ?? Infinity);
    await details.getByRole('button', { name: 'Close details' }).click();
  }

  await run(2);
  const born = (await showView(lab.sidebar, 'NaN path')).getByRole('listitem').first();
  await expect(born).toContainText('Born readings in the input, step 137');
  await expect(born).toContainText('batch: 1 NaN in 20 values, at index [2, 3]');
  await expect(born).toContainText('readings: its first bad element is at index [550, 3]');

  // An output of format 1 opens beside these, with all that it holds.
  await expect(lab.output.getByRole('article', { name: 'error: inplace-modified' })).toBeVisible();
  await expect(await graphIn(lab.output)).toContainText('backward failed');
  await expect(await showView(lab.output, 'Versions')).toContainText('Overwritten');
});
