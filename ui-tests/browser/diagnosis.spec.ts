import { expect, test } from '../support/lab';
import { cellsOf } from '../support/programs';
import { graphIn, showView } from '../support/workbench';

test('a failing cell is explained, leads to its line, and is clean once corrected', async ({
  lab,
  page,
}) => {
  const cells = cellsOf('next_word_lstm');
  await lab.showSidebar();
  await lab.open(cells);
  await expect(lab.sidebar).toContainText('%%gradtrace');
  await lab.runAll();

  for (const workbench of [lab.output, lab.sidebar]) {
    await expect(workbench.getByRole('status')).toHaveText('Failed');
    const finding = workbench.getByRole('article', { name: 'error: inplace-modified' });
    await expect(finding.getByRole('listitem').first()).toContainText('optimizer.step()');
    await expect(finding).toContainText('carry');
  }

  await test.step('the graph shows two steps and the carrier between them', async () => {
    const graph = await graphIn(lab.output);
    await expect(graph.getByRole('group', { name: /^Step \d$/ })).toHaveCount(2);
    await expect(graph.locator('.gv-edge-carrier').first()).toContainText('carry');
    await expect(graph.getByRole('button', { name: /cause$/ })).toBeVisible();
  });

  await test.step('a node’s details are whole in the output, with nothing to scroll', async () => {
    await (await graphIn(lab.output)).getByRole('button', { name: /backward failed/ }).click();
    const details = lab.output.getByRole('region', { name: 'Node details' });
    await expect(details).toContainText('Saved for backward');
    for (const area of [details, lab.output.getByRole('tabpanel', { name: 'Graph' })]) {
      expect(await area.evaluate((each) => each.scrollHeight - each.clientHeight)).toBe(0);
    }
    await details.getByRole('button', { name: 'Close details' }).click();
  });

  await test.step('the versions show the conflict', async () => {
    const versions = await showView(lab.sidebar, 'Versions');
    await expect(versions.getByText(/^saved v\d+ ≠ now v\d+$/).first()).toBeVisible();
    const moments = versions.getByRole('listitem');
    await expect(moments.filter({ hasText: 'Saved for backward' }).first()).toContainText(
      'self.rnn(',
    );
    await expect(moments.filter({ hasText: 'Overwritten' }).first()).toContainText(
      'optimizer.step()',
    );
  });

  await test.step('a place leads to its cell and line', async () => {
    const findings = await showView(lab.sidebar, 'Findings');
    await findings.getByRole('button', { name: 'Cell 2, line 18' }).first().click();
    await expect(lab.editor(1)).toBeFocused();
    await expect(page.getByText(/^Ln 18, Col/)).toBeVisible();
    await findings.getByRole('button', { name: 'Cell 3, line 9' }).first().click();
    await expect(lab.editor(2)).toBeFocused();
    await expect(page.getByText('Ln 9, Col 9')).toBeVisible();
  });

  await test.step('the editor marks the cause until its line is edited', async () => {
    const cause = lab.editor(2).locator('.gv-mark-culprit');
    await expect(cause).toHaveText('optimizer.step()');
    await cause.hover();
    await expect(page.getByRole('tooltip')).toContainText('net.rnn');
    await page.keyboard.press('End');
    await page.keyboard.type('  # edited');
    await expect(cause).toHaveCount(0);
    await expect(lab.editor(2).locator('.gv-mark-related').first()).toBeVisible();
  });

  await test.step('the corrected cell is clean, and the earlier trace stays listed', async () => {
    const corrected = (cells[2] ?? '')
      .replace('retain_graph=True', '')
      .replace('scores, carry', 'carry = tuple(part.detach() for part in carry)\n        $&');
    await lab.editor(2).fill(corrected);
    await lab.start('notebook:run-cell');
    for (const workbench of [lab.output, lab.sidebar]) {
      await expect(workbench.getByRole('status')).toHaveText('Finished');
      await expect(workbench.getByRole('heading', { name: 'No problems found' })).toBeVisible();
    }
    await expect(lab.notebook.locator('.gv-mark-related')).toHaveCount(0);
    await lab.sidebar.getByRole('combobox', { name: 'Trace' }).selectOption({ index: 1 });
    await expect(
      lab.sidebar.getByRole('article', { name: 'error: inplace-modified' }),
    ).toBeVisible();
  });
});

test('a place in a file opens that file at its line', async ({ lab, page }) => {
  await lab.write('helpers.py', 'def bump(values):\n    values.add_(1)\n');
  const failing =
    'y = torch.ones(2, requires_grad=True).exp()\nhelpers.bump(y)\ny.sum().backward()';
  await lab.open(['%load_ext gradviz\nimport helpers, torch', `%%gradtrace\n${failing}`]);
  await lab.runAll();
  await lab.output.getByRole('button', { name: 'helpers.py, line 2' }).first().click();
  await expect(
    page.getByRole('tabpanel', { name: 'helpers.py' }).getByRole('textbox'),
  ).toBeFocused();
  await expect(page.getByText('Ln 2, Col 5')).toBeVisible();
});

test('a cell with nothing to draw gets a brief output that claims no more than was seen', async ({
  lab,
}) => {
  const clearing = 'IPython.display.clear_output()\nweight.sum().backward()';
  const setUp =
    '%load_ext gradviz\nimport IPython, torch\nweight = torch.ones(2, requires_grad=True)';
  await lab.open([setUp]);
  await lab.runAll();
  await lab.finish('notebook:insert-cell-below');
  const run = async (code: string, verdict: string) => {
    await lab.editor(1).fill(`%%gradtrace\n${code}`);
    await lab.finish('notebook:run-cell');
    await expect(lab.output.getByRole('heading').first()).toHaveText(verdict);
  };

  for (const code of ['weight.summ()', 'weight @ torch.ones(3)']) {
    await run(code, 'No autograd cause found');
    await expect(lab.output.getByRole('tab')).toHaveCount(0);
    expect((await lab.output.boundingBox())?.height).toBeLessThan(110);
  }
  await run('total = weight.sum()', 'No gradient was checked');
  await expect(lab.output.locator('.gv-icon-unknown')).toBeVisible();

  const unused = 'layer = torch.nn.Linear(2, 1)\nfor _ in range(8): layer(weight).sum().backward()';
  await run(unused, 'No verdict on training');
  await expect(lab.output.getByText('No update could be linked to a loss.')).toBeVisible();

  await test.step('a cell that clears its output still ends with its trace', async () => {
    await run(clearing, 'No problems found');
    await expect(lab.output.locator('.gv-icon-ok')).toBeVisible();
  });
});
