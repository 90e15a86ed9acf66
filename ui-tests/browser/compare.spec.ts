import { readFileSync } from 'node:fs';
import path from 'node:path';
import { expect, test } from '../support/lab';

const OLD = readFileSync(path.join(__dirname, '../../tests/samples/format-1.gradtrace'), 'utf8');

const SETUP = `%load_ext gradviz
import gradviz, torch
from torch import nn
data, labels = torch.randn(64, 8), torch.randint(3, (64,))`;

const training = (activation: string, rate: number) => `%%gradtrace --deep
torch.manual_seed(0)
body, head = nn.Linear(8, 16), nn.Linear(16, 3)
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=${rate})
for step in range(30):
    hidden = body(data).${activation}()
    loss = nn.functional.cross_entropy(head(hidden), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()`;

test('two runs stand side by side in the sidebar, an output and a page', async ({ lab, page }) => {
  await lab.write('old.gradtrace', OLD);
  await lab.open([
    SETUP,
    training('relu', 0.05),
    'gradviz.last().save("yesterday.gradtrace")',
    training('sigmoid', 0.01),
    'comparison = gradviz.compare("yesterday.gradtrace", gradviz.last())\ncomparison',
  ]);
  await lab.runAll();
  const found = /B computes body\(data\)\.sigmoid\(\) where A computes body\(data\)\.relu\(\)/;
  const inOutput = lab.notebook.getByRole('region', { name: 'Comparison' });
  await expect(inOutput.getByRole('article', { name: 'First difference' })).toContainText(found);
  expect(JSON.stringify(await lab.save())).not.toContain('"plans"');

  await lab.showSidebar();
  await lab.sidebar.getByRole('button', { name: 'Compare two runs' }).press('Enter');
  await expect(lab.sidebar.getByLabel('Run A')).toBeVisible();
  const view = lab.sidebar.getByRole('region', { name: 'Comparison' });
  await expect(view.getByRole('article')).toContainText(found);
  await expect(view.getByRole('row', { name: /^lr/ })).toContainText(/0\.05.*0\.01/);
  await expect(view.getByRole('img', { name: 'Loss of both runs' })).toBeVisible();
  await view.getByRole('button', { name: 'Cell 4, line 6' }).press('Enter');
  await expect(lab.editor(3)).toBeFocused();

  await lab.sidebar.getByLabel('Run A').selectOption('old.gradtrace');
  await expect(view).toContainText('A has no record of them');
  await lab.sidebar.getByLabel('Run A').selectOption('yesterday.gradtrace');
  await expect(view.getByRole('article')).toContainText(found);

  const download = page.waitForEvent('download');
  await lab.output.getByRole('button', { name: 'Export as HTML' }).click();
  const exported = await page.context().newPage();
  await exported.setContent(readFileSync(await (await download).path(), 'utf8'));
  await expect(exported.getByRole('article', { name: 'First difference' })).toContainText(found);
  await exported.close();

  await lab.finish('kernelmenu:shutdown');
  await expect(lab.sidebar.getByRole('alert')).toContainText('Start this notebook’s kernel');
  await expect(view.getByRole('img', { name: 'Loss of both runs' })).toBeVisible();
});
