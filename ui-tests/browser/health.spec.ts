import { test as plainTest, type Locator } from '@playwright/test';
import { expect, test } from '../support/lab';
import { graphIn, openPage } from '../support/workbench';

const DATA = `%load_ext gradviz
import torch
from torch import nn
torch.manual_seed(0)
digits = torch.randint(10, (1920,))
images = torch.randn(10, 16)[digits] + 2 * torch.randn(1920, 16)`;
const training = (labels: string, rate: number) => `%%gradtrace
net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = torch.optim.Adam(net.parameters(), lr=${rate})
for inputs, labels in zip(images.split(32), ${labels}.split(32)):
    loss = nn.functional.cross_entropy(net(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()`;

const objectives = (workbench: Locator) =>
  workbench.getByRole('list', { name: 'Objectives' }).getByRole('listitem');
const advice = (workbench: Locator) => workbench.getByRole('group', { name: 'Advice' });

test('a flat loss gets no all-clear, and a diverging one trains after Apply', async ({
  lab,
  page,
}) => {
  await lab.open([DATA, training('digits.flip(0)', 0.01)]);
  await lab.showSidebar();
  await lab.runAll();

  await test.step('with no cause, the verdict says so and gives advice', async () => {
    for (const workbench of [lab.output, lab.sidebar]) {
      await expect(
        workbench.getByRole('heading', { name: 'No cause found, but the loss is flat' }),
      ).toBeVisible();
      await expect(workbench.locator('.gv-icon-ok')).toHaveCount(0);
      await expect(objectives(workbench)).toHaveText([/flat at .* ln 10.* → .* in 60 steps/]);
      await expect(advice(workbench).getByRole('term')).toHaveText(['ruled out', 'next', 'deeper']);
      // An output's own styles must not squeeze the headings.
      await expect(workbench.getByRole('term').first()).toHaveCSS('float', 'none');
    }
    await expect(lab.sidebar.getByRole('combobox', { name: 'Trace' })).toContainText('loss flat');
    await objectives(lab.sidebar).getByRole('button').press('Enter');
    await expect(lab.editor(1)).toBeFocused();
    await expect(page.getByText(/^Ln 7, Col/)).toBeVisible();
  });

  await test.step('a button traces it deeply, and a node then shows its values', async () => {
    const deeply = { name: 'Run the cell again with --deep' };
    await expect(advice(lab.sidebar).getByRole('button', deeply)).toBeVisible();
    await advice(lab.output).getByRole('button', deeply).click();
    await expect(lab.output.getByText('the loss agrees bit for bit')).toBeVisible();
    await expect(lab.output.getByRole('button', deeply)).toBeHidden();
    const graph = await graphIn(lab.output);
    await graph.getByRole('button', { name: /cross_entropy/ }).click();
    await expect(lab.output.getByRole('group', { name: 'Values' })).toContainText(
      /In step 59.*recording\["loss"\]/,
    );
    await lab.output
      .getByRole('region', { name: 'Node details' })
      .getByRole('definition')
      .getByRole('button')
      .last()
      .click();
    await expect(lab.output.getByRole('img', { name: /^Histogram/ })).toBeVisible();
  });

  await test.step('a cause takes the place of the advice, and its fix trains', async () => {
    await lab.editor(1).fill(training('digits', 10));
    await lab.finish('notebook:run-cell');
    const finding = lab.output.getByRole('article', { name: 'warning: diverging' });
    await expect(finding).toBeVisible();
    await expect(objectives(lab.output)).toHaveCount(1);
    await expect(advice(lab.output)).toBeHidden();
    await finding.getByRole('button', { name: 'Apply and run…' }).click();
    await finding.getByRole('button', { name: 'Apply and run', exact: true }).click();
    await expect(lab.output.getByRole('heading', { name: 'No problems found' })).toBeVisible();
    await expect(objectives(lab.output)).toHaveText([/is falling/]);
  });
});

plainTest('objectives and advice stay text, beside a note in a narrow page', async ({ page }) => {
  const name = `<i>${'long_name'.repeat(8)}`;
  const health = {
    losses: [
      { place: {}, name, trend: 'falling', first: 2, last: 0.25, steps: 30 },
      { place: {}, trend: 'rising', first: 12345, last: null, steps: 30 },
    ],
    summary: [{ topic: '<i>', text: name }],
    advice: [{ topic: 'next', text: name }],
  };
  const findings = [{ id: 'f', kind: 'k', severity: 'note', title: 'T', culprit: {} }];
  await page.setViewportSize({ width: 250, height: 800 });
  const trace = { format: 1, id: 'a', status: 'finished', backward_calls: 30, health, findings };
  const workbench = await openPage(page, trace);
  await expect(objectives(workbench)).toContainText([
    `${name} is fallingUnknown line2.00 → 0.25`,
    'the loss is risingUnknown line1.23e4 → NaN/Inf',
  ]);
  await expect(advice(workbench)).toContainText(name);
  await expect(page.locator('i')).toHaveCount(0);
  const view = workbench.getByRole('tabpanel', { name: 'Findings' });
  expect(await view.evaluate((each) => each.scrollWidth - each.clientWidth)).toBe(0);
});
