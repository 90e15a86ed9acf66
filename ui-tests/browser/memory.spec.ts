import { test as plainTest, type Locator } from '@playwright/test';
import { expect, test } from '../support/lab';
import { openPage, showView } from '../support/workbench';

const MODEL = `%load_ext gradviz
import torch
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(10, 50), nn.Linear(50, 10)
    def forward(self, x):
        hidden = self.up(x).tanh()
        return self.down(hidden)
model = nn.Sequential(*(Block() for _ in range(4)))
optimizer = torch.optim.Adam(model.parameters())`;

const TRAINING = `%%gradtrace
model(torch.ones(500, 10)).mean().backward()
optimizer.step()`;

const TOO_LARGE = `%%gradtrace
scores = model(torch.ones(500, 10))
scores.expand(2**40, -1, -1).exp()`;

const rows = (view: Locator) => view.getByRole('treegrid').getByRole('row');

test('what a step holds leads to its line, and running out leads to the view', async ({
  lab,
  page,
}) => {
  await lab.open([MODEL, TRAINING]);
  await lab.showSidebar();
  await lab.runAll();
  await expect(lab.output.getByRole('status')).toHaveText(/Finished/);
  const view = await showView(lab.sidebar, 'Memory');

  await test.step('alike blocks share a row, and a use filters the rows', async () => {
    await expect(view.getByRole('group', { name: 'Uses' }).getByRole('button')).toHaveText([
      'Parameters 17 kB',
      'Gradients 17 kB',
      'Optimizer state 34 kB',
      'Saved for backward 480 kB',
      'Data, results, buffers 4 B',
    ]);
    await expect(rows(view).first()).toHaveText(/^model\[0-3\] ×4\s*548 kB$/);
    await view.getByRole('button', { name: /^Gradients/ }).click();
    await expect(rows(view)).toHaveText([/17 kB/, /^up.*8.8 kB/, /^down.*8.16 kB/]);
    await view.getByRole('button', { name: /^Gradients/ }).click();
    expect(await view.evaluate((each) => each.scrollWidth - each.clientWidth)).toBe(0);
  });

  await test.step('the keyboard alone reaches the heaviest line', async () => {
    await view.getByRole('button', { name: 'By line' }).press('Enter');
    await page.keyboard.press('Tab');
    await expect(rows(view).first()).toHaveText(/^hidden = self.up\(x\).tanh\(\) Cell 1, line 9/);
    await page.keyboard.press('ArrowRight');
    await page.keyboard.press('ArrowDown');
    await expect(rows(view).nth(1)).toHaveText(/^tanh \[500, 50\] float32 ×4\s*400 kB$/);
    await expect(rows(view).nth(1)).toBeFocused();
    await page.keyboard.press('Tab');
    await page.keyboard.press('Enter');
    await expect(lab.editor(0)).toBeFocused();
    await expect(page.getByText(/^Ln 9, Col/)).toBeVisible();
  });

  await test.step('a failed allocation is a finding, with what was held then', async () => {
    await lab.editor(1).fill(TOO_LARGE);
    await lab.finish('notebook:run-cell');
    const finding = lab.output.getByRole('article', { name: 'error: out-of-memory' });
    await expect(finding).toContainText('asked for 22 PB at once');
    await expect(finding).toContainText('the operands had shape [1099511627776, 500, 10]');
    const then = lab.output.getByRole('tabpanel', { name: 'Memory' });
    await expect(then).toContainText('when the memory ran out');
    await expect(rows(then).filter({ hasText: /^scores/ })).toHaveText(/20 kB/);
  });
});

plainTest('a page shows each device, keeps names as text, and can do without', async ({ page }) => {
  const trace = { format: 1, id: 'a', status: 'finished' };
  const old = await showView(await openPage(page, trace), 'Memory');
  await expect(old).toContainText('No memory was counted');

  const modules = [
    { name: '<b>net', saved: 3000, place: 7 },
    { name: 'orphan', depth: 1e9, saved: 1000, repeats: 0 },
  ];
  const devices = [
    { device: 'cuda:0', total: { saved: 3000 }, modules },
    { device: 'cpu', total: { other: 8 }, modules: [{ name: 'data', other: 8 }] },
  ];
  const workbench = await openPage(page, { ...trace, memory: { step: 0, devices } });
  const view = await showView(workbench, 'Memory');
  await expect(rows(view)).toHaveText([/^<b>net\s*3 kB$/, /^orphan\s*1 kB$/]);
  await view.getByRole('combobox', { name: 'Device' }).selectOption('cpu');
  await expect(rows(view)).toHaveText([/^data\s*8 B$/]);
});
