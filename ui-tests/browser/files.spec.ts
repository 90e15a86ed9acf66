import { readFileSync } from 'node:fs';
import path from 'node:path';
import type { Edit, Finding, TraceData } from '../../src/model/trace';
import { expect, MIME_TYPE, test } from '../support/lab';

const SAVED = readFileSync(path.join(__dirname, '../../tests/samples/format-1.gradtrace'), 'utf8');

const BAD_FILES = {
  empty: ['', 'it is empty'],
  cut: [SAVED.slice(0, 200), 'truncated or damaged'],
  other: ['{"cells": []}', 'not a gradviz trace'],
  newer: ['{"format": 3}', 'Upgrade jupyterlab-gradviz'],
} as const;

test('a double click opens a saved trace with no kernel, or says what is wrong', async ({
  lab,
  page,
  browserName,
}) => {
  await lab.write('run.gradtrace', SAVED);
  for (const [name, [text]] of Object.entries(BAD_FILES))
    await lab.write(`${name}.gradtrace`, text);
  await page.sidebar.openTab('filebrowser');
  await page.filebrowser.refresh();
  const open = async (name: string) => {
    const item = page.locator('.jp-DirListing-item', { hasText: name });
    await item.dblclick();
    // Firefox takes Playwright's two clicks for single ones.
    if (browserName === 'firefox') await item.dispatchEvent('dblclick');
    return page.getByRole('tabpanel', { name }).getByRole('region', { name: 'Gradient trace' });
  };

  const workbench = await open('run.gradtrace');
  await expect(workbench.getByRole('article').first()).toBeVisible();
  expect(await (await page.request.get('/api/kernels')).json()).toEqual([]);

  for (const [name, [, message]] of Object.entries(BAD_FILES)) {
    await expect((await open(`${name}.gradtrace`)).getByRole('alert')).toContainText(message);
  }
});

test('a saved output applies across cells and files, and runs nothing', async ({
  lab,
  page,
  tmpPath,
}) => {
  const root = await page.evaluate(() => {
    const config = document.getElementById('jupyter-config-data')?.textContent ?? '';
    return (JSON.parse(config) as { serverRoot: string }).serverRoot;
  });
  const fix = (title: string, where: Partial<Edit>) => {
    const change = {
      start: 2,
      stop: 3,
      original: '    size = 1\n',
      text: '    size = 2  # <b>\u202e\n',
    };
    const edit = { file: null, cell: null, cell_id: null, digest: '', ...change, ...where };
    return { title, safety: 'safe' as const, effect: '', edits: [edit] };
  };
  const trace = { ...(JSON.parse(SAVED) as TraceData), cell_id: 'cell-3', ignored: 2 };
  (trace.findings[0] as Finding).fixes = [
    fix('In a class', { cell: 1, cell_id: 'cell-0' }),
    fix('Made already', { cell: 1, cell_id: 'cell-0', digest: 'other' }),
    fix('In a file', { file: `${root}/${tmpPath}/net.py` }),
    fix('Out of reach', { file: '/elsewhere/net.py' }),
  ];
  const source = 'class Net:\n    size = 1\n';
  const outputs = [{ output_type: 'display_data', data: { [MIME_TYPE]: trace }, metadata: {} }];
  await lab.write('net.py', source);
  await lab.open([source, 'data = 1', 'net = Net()', { source: 'train(net)', outputs }]);
  await lab.showSidebar();
  await expect(lab.sidebar).toContainText('2 findings ignored');
  const card = (title: string) => lab.sidebar.getByRole('region', { name: `Fix: ${title}` });
  const press = (title: string, name: string) =>
    card(title).getByRole('button', { name, exact: true }).click();

  await expect(card('In a class').getByRole('insertion')).toHaveText('size = 2  # <b>\\u{202e}');
  await press('In a class', 'Verify…');
  await expect(card('In a class')).toContainText('Only the kernel that made this trace');
  await press('In a class', 'Apply');
  await expect(lab.editor(0)).toContainText('size = 2');
  await expect(card('In a class')).toContainText('This kernel did not make the trace');

  for (const title of ['Made already', 'Out of reach', 'In a file']) {
    await press(title, 'Show the change');
    await press(title, 'Apply');
  }
  await expect(card('Made already')).toContainText(/already has this change.*Restart it/);
  await expect(card('Out of reach')).toContainText('in your own editor');
  await expect(card('In a file')).toContainText(/Applied to net\.py.*Restart it/);
  expect(await (await page.request.get(`/api/contents/${tmpPath}/net.py`)).text()).toContain(
    'size = 2',
  );

  await lab.start('apputils:activate-command-palette');
  await page.locator('.lm-CommandPalette-input').fill('gradviz');
  await expect(page.locator('.lm-CommandPalette-item[data-command^="gradviz:"]')).toHaveCount(3);
});
