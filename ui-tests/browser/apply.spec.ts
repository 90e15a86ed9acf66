// Each job goes on to its end: the fix is applied, the listed cells run, and the loss falls.
import type { Locator } from '@playwright/test';
import { expect, test, type Lab } from '../support/lab';

const LOAD = '%load_ext gradviz';
const DATA = `import torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(16, 4)
y = x[:, :1].tanh()`;
const net = (body: string, layers = 'nn.Linear(4, 4)') => `from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = ${layers}
        self.head = nn.Linear(4, 1)
    def forward(self, x):
${body.replace(/^/gm, '        ')}
        return self.head(h)`;
const WRITES = net('h = self.body(x).tanh()\nh += x');
const OPTIMIZER = 'optimizer = torch.optim.Adam(model.parameters(), 0.05)';
const loop = (forward = 'out = model(x)') => `losses = []
for _ in range(40):
    ${forward}
    loss = (out - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("learned" if losses[-1] < losses[0] / 4 else "stuck")`;

const firstFix = (lab: Lab) => lab.output.getByRole('region', { name: /^Fix: / }).first();
const button = (within: Locator, name: string) => within.getByRole('button', { name, exact: true });
const printed = (lab: Lab) => lab.notebook.locator('.jp-OutputArea-output pre');
const learns = (lab: Lab) => expect(printed(lab).filter({ hasText: /^learned/ })).toBeVisible();

async function runCell(lab: Lab, cell: number) {
  await lab.editor(cell).press('Control+Enter');
  await expect(lab.notebook.locator('.jp-InputPrompt', { hasText: '*' })).toHaveCount(0);
}

async function applyAndRun(lab: Lab, listed: RegExp[], confirm = 'Apply and run') {
  const fix = firstFix(lab);
  await button(fix, 'Apply and run…').click();
  await expect(fix.getByRole('listitem')).toHaveText(listed);
  await button(fix, confirm).click();
}

test('state that an earlier cell set is made anew', async ({ lab }) => {
  const gru = `${DATA}\nmodel = nn.GRU(4, 1)\n${OPTIMIZER}\nhidden = None\ny = y * 0 + 0.5`;
  const training = `# A comment may stand above the magic.\n%%gradtrace\n${loop('out, hidden = model(x, hidden)')}`;
  await lab.open([LOAD, gru, training]);
  await lab.runAll();
  await expect(lab.output.getByRole('list', { name: 'Source' })).toContainText('starts here');
  await expect(lab.editor(2).locator('.gv-mark-fix-below')).toContainText('out, hidden =');

  const fix = firstFix(lab);
  await button(fix, 'Apply').click();
  await expect(fix.getByRole('listitem')).toHaveText([/Cell 2 hidden still holds/, /Cell 3/]);
  await button(fix, 'Run').click();
  await learns(lab);
  await expect(lab.output.getByRole('status')).toHaveText('Finished');
});

test('a model from a factory, made under a loop, is made anew with its optimizer', async ({
  lab,
}) => {
  const factory = 'def build():\n    return Net()';
  const models = 'for _ in range(1):\n    if True:\n        model = build()';
  const aside = 'baseline = nn.Linear(4, 1)';
  await lab.open([LOAD, DATA, WRITES, factory, models, aside, OPTIMIZER, `%%gradtrace\n${loop()}`]);
  await lab.runAll();
  await applyAndRun(lab, [/Cell 3 has the fix/, /Cell 5/, /Cell 7/, /Cell 8/]);
  await learns(lab);
});

test('under “trace every cell”, forward may have a cell of its own', async ({ lab }) => {
  const forward = 'loss = (model(x) - y).square().mean()\nfirst = loss.item()';
  const step = 'optimizer.zero_grad()\nloss.backward()\noptimizer.step()';
  const check = 'print("learned" if (model(x) - y).square().mean() < first else "stuck")';
  const start = `${LOAD}\n%gradtrace on`;
  await lab.open([start, DATA, WRITES, 'model = Net()', OPTIMIZER, forward, `${step}\n${check}`]);
  await lab.runAll();
  await applyAndRun(lab, [/Cell 3/, /Cell 4/, /Cell 5/, /Cell 6/, /Cell 7/]);
  await learns(lab);
});

test('a cured warning stays away, and an ignored one is counted', async ({ lab }) => {
  const hidden = net('h = self.body[0](x)', '[nn.Linear(4, 4)]');
  const ignored =
    'for _ in range(3):\n    model(x).sum().backward()\n    optimizer.step()  # gradviz: ignore';
  const start = `${LOAD}\n%gradtrace on`;
  await lab.open([start, DATA, hidden, `model = Net()\n${OPTIMIZER}`, loop(), '']);
  await lab.runAll();
  await expect(lab.output).toContainText('not-updated');
  await applyAndRun(lab, [/Cell 3/, /Cell 4/, /Cell 5/]);
  await expect(lab.output).toBeHidden();
  await learns(lab);

  await lab.editor(5).fill(ignored);
  await runCell(lab, 5);
  await expect(printed(lab).last()).toContainText('gradviz: 1 finding ignored');
  await expect(lab.output).toBeHidden();
});

test('an imported file is saved and reloaded, with the notebook in front', async ({ lab }) => {
  await lab.write('network.py', `${WRITES}\n`);
  const model = `from network import Net\nmodel = Net()\n${OPTIMIZER}`;
  await lab.open([LOAD, DATA, model, `%%gradtrace\n${loop()}`]);
  await lab.runAll();
  await applyAndRun(lab, [/Reload network/, /Cell 3/, /Cell 4/]);
  await learns(lab);
});

test('a file whose import does work takes a restart', async ({ lab }) => {
  await lab.write('network.py', `${WRITES}\nprint("registering")\n`);
  const model = `import network\nmodel = network.Net()\n${OPTIMIZER}`;
  await lab.open([LOAD, DATA, model, `%%gradtrace\n${loop()}`]);
  await lab.runAll();
  await applyAndRun(lab, [/Cell 2/, /Cell 3/, /Cell 4/], 'Apply, restart and run');
  await learns(lab);
});

test('a file from %%writefile is fixed in its cell', async ({ lab }) => {
  const model = `from network import Net\nmodel = Net()\n${OPTIMIZER}`;
  await lab.open([
    LOAD,
    `%%writefile network.py\n${WRITES}`,
    DATA,
    model,
    `%%gradtrace\n${loop()}`,
  ]);
  await lab.runAll();
  await expect(lab.editor(1).locator('.gv-mark-culprit')).toHaveText('h += x');
  await applyAndRun(lab, [/Cell 2/, /Reload network/, /Cell 4/, /Cell 5/]);
  await learns(lab);
  await expect(lab.editor(1)).toContainText('h = h + x');
});

test('%gradtrace goes back past a typo, and finds an untraced write', async ({ lab }) => {
  await lab.open([
    LOAD,
    DATA,
    WRITES,
    `model = Net()\n${OPTIMIZER}`,
    loop(),
    'pritn(loss)',
    '%gradtrace',
  ]);
  await lab.runAll();
  await expect(printed(lab).filter({ hasText: 'run %gradtrace' })).toBeVisible();
  await runCell(lab, 5);
  await runCell(lab, 6);
  await expect(lab.output).toContainText('most likely by h += x');
  await applyAndRun(lab, [/Cell 3/, /Cell 4/, /Cell 5/]);
  await learns(lab);
});
