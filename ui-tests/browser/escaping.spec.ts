import { readFileSync, writeFileSync } from 'node:fs';
import { expect, test } from '@playwright/test';
import { chain, edge } from '../support/graphs';
import { downloadFrom, graphIn, openPage, showView } from '../support/workbench';

// Short enough to be drawn whole in a box.
const NAME = '<i>"\\N &lt; }名前🔥\\';
const SOURCE = '</script><img src=x onerror="document.title=1"> # é';

const place = { source: SOURCE, line: 1, cell: 1 };
const graph = chain([
  { name: NAME, module: `${NAME}.a`, place: 0 },
  { module: `${NAME}.b`, step: 1 },
]);
const finding = {
  id: NAME,
  kind: NAME,
  severity: 'error',
  title: `\`${NAME}\` broke`,
  culprit: {
    ...place,
    inside: {
      package: NAME,
      version: '1.2',
      file: NAME,
      line: 7,
      function: 'f',
      source: `${SOURCE}!`,
    },
  },
  notes: [SOURCE],
  graph: { ...graph, edges: [edge(0, 1, { carrier: NAME })], places: [place] },
  timelines: [
    { name: NAME, shape: null, events: [{ action: 'saved', version: 0, step: 0, place }] },
  ],
  path: [{ state: 'born', phase: 'forward', op: NAME, name: null, place, step: 0 }],
};
const history = { steps: [0], layers: [{ name: NAME, gradient_norm: [1], update_ratio: [1] }] };
const trace = { format: 1, id: 'a', status: 'failed', findings: [finding], history };

test('markup, quotes, DOT syntax and non-ASCII text show literally in every view', async ({
  page,
}) => {
  const workbench = await openPage(page, trace);
  await expect(workbench.getByRole('article')).toContainText(`${NAME} broke`);
  await expect(workbench.getByRole('article')).toContainText(SOURCE);
  await expect(workbench.getByRole('article')).toContainText(
    `Inside ${NAME} 1.2, f${SOURCE}!${NAME}, line 7`,
  );
  await expect(
    (await graphIn(workbench)).locator('text').getByText(NAME, { exact: true }),
  ).toHaveCount(2);
  for (const name of ['Versions', 'NaN path', 'Gradients']) {
    await expect(await showView(workbench, name)).toContainText(NAME);
    await expect(page.locator('img, i')).toHaveCount(0);
  }
});

test('they show literally in exported SVG and DOT too', async ({ page }) => {
  const workbench = await openPage(page, trace);
  await graphIn(workbench);
  const dot = await downloadFrom(workbench.getByRole('button', { name: 'Export as DOT' }));
  const svg = await downloadFrom(workbench.getByRole('button', { name: 'Export as SVG' }));

  const { Graphviz } = await import('@hpcc-js/wasm-graphviz');
  writeFileSync(`${dot}.svg`, (await Graphviz.load()).layout(readFileSync(dot, 'utf8'), 'svg'));
  for (const file of [svg, `${dot}.svg`]) {
    await page.goto(`file://${file}`);
    await expect(page.locator('text').getByText(NAME, { exact: true })).toHaveCount(2);
  }
});

test('a page whose data is cut short says so', async ({ page }) => {
  const workbench = await openPage(page, trace, (html) => html.replace('"status":', ''));
  await expect(workbench.getByRole('alert')).toContainText('not complete JSON');
});
