// Each view, in an exported page: the same code as in JupyterLab, without the wait for it.
import { writeFileSync } from 'node:fs';
import { expect, test } from '@playwright/test';
import { chain, times } from '../support/graphs';
import { python, traceOf } from '../support/programs';
import { graphIn, openPage, showView } from '../support/workbench';

test('a healthy transformer opens folded, and can be explored and searched', async ({ page }) => {
  const workbench = await openPage(page, traceOf('transformer'));
  const graph = await graphIn(workbench);
  await expect(graph).toContainText('4×10×32');
  await graph.getByRole('button', { name: /^model\.blocks\[0–11\] ×12/ }).click();
  await graph.getByRole('button', { name: /^model\.blocks\[0\],/ }).click();
  await expect(graph.getByRole('button', { name: /layer_norm/ })).toBeVisible();

  const search = workbench.getByRole('searchbox', { name: 'Find a node' });
  await search.fill('blocks[7].mlp[2]');
  await search.press('Enter');
  await expect(graph.getByRole('button', { pressed: true })).toBeInViewport();
  const details = workbench.getByRole('region', { name: 'Node details' });
  await expect(details).toContainText('model.blocks[7].mlp[2]');
  await expect(details).toContainText('4×10×32 · float32 · cpu');
  await expect(details).toContainText('self.mlp(x)');
  await expect(details.getByRole('table')).toContainText(/\d kB/);
  await search.press('Shift+Enter');
  await expect(details).toContainText('model.blocks[7].mlp[2].bias');

  await workbench.getByRole('button', { name: 'Legend' }).click();
  await expect(workbench.getByRole('list', { name: 'Legend' })).toContainText('freed');
});

test('a cause fits a 320 px panel readably, and the rest is a click away', async ({ page }) => {
  await page.setViewportSize({ width: 320, height: 800 });
  const workbench = await openPage(page, traceOf('next_word_lstm'));
  await workbench.getByRole('button', { name: 'See the graph' }).click();
  const graph = await graphIn(workbench);
  const boxes = graph.locator('.gv-box');
  for (const box of await boxes.all()) await expect(box).toBeInViewport({ ratio: 0.95 });
  await expect(graph.getByRole('button', { name: /backward failed/ })).toBeVisible();

  const few = await boxes.count();
  await graph
    .getByRole('button', { name: /hidden operation/ })
    .first()
    .click();
  await expect.poll(() => boxes.count()).toBeGreaterThan(few);
  await workbench.getByRole('button', { name: 'Whole graph' }).click();
  await expect(graph.getByRole('button', { name: /^Step \d$/, expanded: true })).toHaveCount(2);
});

test('tabs and the graph work from the keyboard', async ({ page }) => {
  const workbench = await openPage(page, traceOf('transformer'));
  const graph = await graphIn(workbench);
  await workbench.getByRole('searchbox').focus();
  await page.keyboard.press('Tab');
  const blocks = graph.getByRole('button', { name: /^model\.blocks\[0–11\] ×12/ });
  await expect(async () => {
    await page.keyboard.press('ArrowDown');
    await expect(blocks).toBeFocused({ timeout: 100 });
  }).toPass();
  await page.keyboard.press('Enter');
  await expect(blocks).toHaveAttribute('aria-expanded', 'true');
  await expect(blocks).toBeFocused();

  await workbench.getByRole('tab', { name: 'Graph' }).press('ArrowLeft');
  await expect(workbench.getByRole('tab', { name: 'Memory', selected: true })).toBeFocused();
});

test('the NaN path runs from birth to damage, and leads to the graph', async ({ page }) => {
  const workbench = await openPage(page, traceOf('speech_ctc_padded'));
  const stops = (await showView(workbench, 'NaN path')).getByRole('listitem');
  await expect(stops.first()).toContainText('Born');
  await expect(stops.first().getByRole('table')).toBeVisible();
  await expect(stops.last()).toContainText('Damaged');
  await stops.first().getByRole('button', { name: 'Show in graph' }).click();
  await expect(
    (await graphIn(workbench)).getByRole('button', { pressed: true }),
  ).toHaveAccessibleName(/NaN or Inf/);
});

test('versions lead to the graph only where it is their own', async ({ page }) => {
  const workbench = await openPage(page, traceOf('stateful_autoencoder'));
  const versions = await showView(workbench, 'Versions');
  await expect(versions).toContainText('from an ordinary step');
  const link = versions.getByRole('button', { name: 'Show in graph' });
  await expect(link).toHaveCount(0);
  await workbench.getByRole('article').getByRole('button', { expanded: true }).click();
  await link.first().click();
  await expect(workbench.getByRole('region', { name: 'Node details' })).toBeVisible();
});

test('a loop of harmless writes is one stop on the way to the conflict', async ({ page }) => {
  const place = { cell: 1, line: 2, source: 'states[t] = x' };
  const event = (action: string, version: number, conflict = false) => ({
    action,
    version,
    conflict,
    step: 0,
    place,
  });
  const writes = [1, 2, 3].map((version) => event('written', version));
  const events = [
    ...writes,
    event('saved', 3),
    event('written', 4, true),
    event('needed', 3, true),
  ];
  const timelines = [{ name: 'states', shape: null, events }];
  const workbench = await openPage(page, { format: 1, id: 'a', status: 'failed', timelines });
  await expect((await showView(workbench, 'Versions')).getByRole('listitem')).toContainText([
    /^v3Written in place repeatedly/,
    /^v3Saved/,
    /^v4Overwritten/,
    /needs v3 but finds v4/,
  ]);
});

test('gradients are plotted for every layer of a real run', async ({ page }) => {
  const gradients = await showView(await openPage(page, traceOf('transformer')), 'Gradients');
  await expect(
    gradients.getByRole('img', { name: 'Loss by step' }).locator('canvas'),
  ).toBeVisible();
  await gradients.getByRole('rowheader', { name: 'head', exact: true }).click();
  await expect(gradients.getByRole('img', { name: 'model.head by step' })).toBeVisible();
  // Updates are sampled, and a step that was skipped must not read as one without an update.
  await expect(gradients.getByRole('treegrid')).not.toContainText('none');
  await expect(gradients).toContainText('stays within its own step');
});

test('zero, missing and non-finite gradients differ, and reach is stated', async ({ page }) => {
  const layer = (name: string, last: unknown) => ({
    name,
    gradient_norm: [1, last],
    update_ratio: [],
  });
  const layers = [layer('dead', 0), layer('unused', null), layer('broken', 'nonfinite')];
  const history = { steps: [0, 1], loss: [1, 'nonfinite'], reach: [0, 3], layers };
  const workbench = await openPage(page, { format: 1, id: 'a', status: 'finished', history });
  const gradients = await showView(workbench, 'Gradients');
  await expect(gradients.getByRole('row')).toHaveText([
    /Layer/,
    'dead0',
    'unusednone',
    'brokenNaN/Inf',
  ]);
  await expect(gradients.getByRole('list', { name: 'Extremes' }).getByRole('listitem')).toHaveText([
    /^Not finite\s+broken/,
    /^No gradient\s+unused/,
  ]);
  await expect(gradients).toContainText('up to 3 earlier steps');
});

test('sampled readings are counted against the steps of the run', async ({ page }) => {
  const layers = [{ name: 'net', gradient_norm: [1, 1, 1], update_ratio: [1, null, null] }];
  const history = { steps: [0, 113, 120], loss: [2, 1, 'nonfinite'], layers };
  const findings = [{ id: 'f', kind: 'k', severity: 'error', title: 'T', culprit: {}, step: 120 }];
  const trace = { format: 1, id: 'a', status: 'finished', steps: 374, history, findings };
  const gradients = await showView(await openPage(page, trace), 'Gradients');
  await expect(gradients.getByRole('note')).toHaveText([
    'Sampled: 3 of 374 steps shown. The sample skips steps 114–119, just before the finding.',
  ]);
  await expect(gradients.getByRole('columnheader').last()).toHaveText('Update step 0');
});

test('a plot keeps its axis when no reading is finite', async ({ page }) => {
  const leftOfPlot = async (loss: unknown[]) => {
    const history = { steps: [0, 1], loss };
    const workbench = await openPage(page, { format: 1, id: 'a', status: 'finished', history });
    const plot = (await showView(workbench, 'Gradients')).getByRole('img', { name: /^Loss/ });
    await expect(plot.locator('.u-over')).toHaveCSS('left', /^[1-9]\d+px$/);
    return (await plot.locator('.u-over').boundingBox())?.x;
  };
  const usual = await leftOfPlot([2, 1]);
  expect(await leftOfPlot([null, null])).toBe(usual);
  expect(await leftOfPlot(['nonfinite', 'nonfinite'])).toBe(usual);
  await expect(page.getByText('NaN/Inf throughout')).toBeVisible();
});

test('only a run that was watched whole, backward included, gets the tick', async ({ page }) => {
  const whole = { format: 1, id: 'a', status: 'finished', operations: 9, backward_calls: 1 };
  const doubts = [
    { backward_calls: 0 },
    { fault: 'KeyError' },
    { unseen_backward_calls: 1 },
    { failed_rules: [{ kind: 'nonfinite', fault: 'KeyError' }] },
    { ignored: 1 },
    { missing_ranks: [1] },
    { health: { losses: [{ place: {}, trend: 'rising', first: 1, last: 2 }] } },
  ];
  for (const doubt of doubts) {
    const workbench = await openPage(page, { ...whole, ...doubt });
    await expect(workbench.locator('.gv-status > .gv-icon')).toHaveClass(/gv-icon-unknown/);
    await expect(workbench.getByRole('heading', { name: 'No problems found' })).toBeHidden();
  }
  await expect((await openPage(page, whole)).locator('.gv-icon-ok')).toBeVisible();
});

test('what was not checked is named above the views, with or without findings', async ({
  page,
}) => {
  const gaps = {
    unseen_backward_calls: 2,
    failed_rules: [{ kind: 'graph-cut', fault: 'KeyError: <b>' }],
  };
  for (const trace of [{ format: 1, id: 'a', status: 'finished' }, traceOf('next_word_lstm')]) {
    await expect((await openPage(page, { ...trace, ...gaps })).getByRole('alert')).toHaveText(
      /^Not checked: kind graph-cut.*KeyError: <b>.*2 backward calls/,
    );
  }
});

test('past its size limit the graph stays folded, and says so', async ({ page }) => {
  const graph = chain(times(2000, () => [{}]));
  const focus = graph.nodes.map(({ id }) => id);
  const finding = {
    id: 'f',
    kind: 'graph-growth',
    severity: 'note',
    title: 'Large',
    culprit: {},
    graph,
    focus,
  };
  const workbench = await openPage(page, {
    format: 1,
    id: 'a',
    status: 'finished',
    findings: [finding],
  });
  await expect(workbench.getByRole('note')).toContainText('size limit');
  await expect((await graphIn(workbench)).locator('.gv-box')).toHaveCount(300);
});

test('a page does not take a run that never ended for one that goes on', async ({ page }) => {
  const workbench = await openPage(page, { ...traceOf('next_word_lstm'), status: 'running' });
  await expect(workbench.getByRole('status')).toHaveText('Unfinished');
  await expect(workbench).toContainText('It may have died');
});

test('a page exported from Python works under its own content security policy', async ({
  page,
}) => {
  const [saved, exported] = ['trace.json', 'trace.html'].map((name) =>
    test.info().outputPath(name),
  ) as [string, string];
  writeFileSync(saved, JSON.stringify(traceOf('next_word_lstm')));
  python('import sys, gradviz; gradviz.load(sys.argv[1]).export(sys.argv[2])', [saved, exported]);
  await page.goto(`file://${exported}`);
  const workbench = page.getByRole('region', { name: 'Gradient trace' });
  await expect(await graphIn(workbench)).toContainText('carry');
  await expect(workbench).toHaveCSS('display', 'flex');
});

test('layout runs in a worker, or on the page where workers are forbidden', async ({ page }) => {
  const requests: string[] = [];
  page.on('request', (request) => requests.push(request.url()));
  await graphIn(await openPage(page, traceOf('next_word_lstm')));
  expect(page.workers()).toHaveLength(1);

  const policy = `<meta http-equiv="Content-Security-Policy" content="worker-src 'none'; script-src 'unsafe-inline' 'wasm-unsafe-eval' blob:">`;
  await graphIn(
    await openPage(page, traceOf('next_word_lstm'), (html) =>
      html.replace('<title>', `${policy}$&`),
    ),
  );
  expect(page.workers()).toHaveLength(0);
  expect(requests.filter((url) => !/^(file|blob):/.test(url))).toEqual([]);
});
