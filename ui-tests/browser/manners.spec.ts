// How the views behave towards the notebook around them.
import type { Request } from '@playwright/test';
import { expect, test } from '../support/lab';
import { cellsOf } from '../support/programs';
import { graphIn } from '../support/workbench';

test('an output shows more than it saves, and shares the keyboard with JupyterLab', async ({
  lab,
  page,
}) => {
  const [load, ...program] = cellsOf('next_word_lstm');
  const little = 'import gradviz.notebook.saved_output as saved\nsaved._ROOM = 20_000';
  await lab.open([`${load}\n${little}`, ...program, '']);
  await lab.runAll();
  await expect.poll(async () => JSON.stringify(await lab.save())).toContain('left out to keep');
  const isWhole = async () => {
    await expect(lab.output.getByRole('status')).toHaveText('Failed');
    await expect(await graphIn(lab.output)).toContainText('carry');
    await expect(lab.output).not.toContainText('left out to keep');
  };
  await isWhole();

  const cells = lab.notebook.locator('.jp-CodeCell');
  const cause = (await graphIn(lab.output)).getByRole('button', { name: /cause$/ });
  await test.step('plain keys and typing start no notebook command', async () => {
    await cause.focus();
    for (const key of ['x', 'd', 'd', 'm', 'b', '0', '0', 'Enter']) await page.keyboard.press(key);
    await expect(cause).toHaveAttribute('aria-pressed', 'true');
    const search = lab.output.getByRole('searchbox', { name: 'Find a node' });
    await search.pressSequentially('xddmb');
    await search.press('Shift+Enter');
    await expect(search).toHaveValue('xddmb');
    await search.press('Control+z');
    await expect(search).not.toHaveValue('xddmb');
    await search.fill('rnn');
    await search.press('Escape');
    await expect(search).toHaveValue('');
    await expect(search).toBeFocused();
    await expect(cells.locator('.jp-InputPrompt')).toHaveText(['[1]:', '[2]:', '[3]:', '[ ]:']);
    await expect(page.getByRole('dialog')).toBeHidden();
  });

  await test.step('Ctrl+S saves, from an output and from the sidebar', async () => {
    await lab.showSidebar();
    for (const focused of [cause, lab.sidebar.getByRole('tab', { selected: true })]) {
      // JupyterLab ignores the key while it is still busy with the last save.
      await expect(async () => {
        const isSave = (request: Request) =>
          /^PUT .*ipynb/.test(`${request.method()} ${request.url()}`);
        await Promise.all([
          page.waitForRequest(isSave, { timeout: 2000 }),
          focused.press('Control+s'),
        ]);
      }).toPass({ timeout: 45_000 });
    }
  });

  await test.step('Escape deselects, then closes the search bar, then leads to the cell', async () => {
    const searchBar = lab.notebook.locator('.jp-DocumentSearch-overlay');
    await cause.press('Control+f');
    await expect(searchBar).toBeVisible();
    await expect(cause).toHaveAttribute('aria-pressed', 'true');
    await cause.press('Escape');
    await expect(cause).toHaveAttribute('aria-pressed', 'false');
    await expect(searchBar).toBeVisible();
    await cause.press('Escape');
    await expect(searchBar).toBeHidden();
    await cause.press('Escape');
    await expect(cells.nth(2)).toBeFocused();
  });

  await test.step('a trace that was never streamed is shown whole too', async () => {
    const train = (program[1] ?? '').replace('%%gradtrace', '').replaceAll('\n', '\n    ');
    const block = `with contextlib.suppress(RuntimeError), gradviz.trace() as trace:${train}`;
    await lab.editor(3).fill(`import contextlib, gradviz\n${block}\ntrace`);
    await lab.finish('notebook:run-cell');
    await expect
      .poll(async () => JSON.stringify(await lab.save()))
      .toMatch(/left out to keep.*"execute_result"/);
    await expect(lab.notebook.getByRole('region', { name: 'Gradient trace' })).toHaveCount(2);
    await isWhole();
  });
});

test('a cell that runs again takes the marks of its old cause along', async ({ lab }) => {
  const bump = (copy: string) => `def bump(y):\n    y = y${copy}\n    return y.add_(1)`;
  const failing = 'y = torch.ones(2, requires_grad=True).exp()\ny = bump(y)\ny.sum().backward()';
  const marks = lab.notebook.locator('[class*="gv-mark-"]');
  const cause = lab.editor(1).locator('.gv-mark-culprit');
  const run = async (cell: number, source?: string) => {
    // The kernel drops a cell that is sent while another is failing.
    await expect(lab.notebook.locator('.jp-InputPrompt', { hasText: '*' })).toHaveCount(0);
    if (source) await lab.editor(cell).fill(source);
    await lab.editor(cell).focus();
    await lab.finish('notebook:run-cell');
  };
  await lab.open(['%load_ext gradviz\nimport torch', bump(''), `%%gradtrace\n${failing}`, '']);
  await lab.runAll();
  await expect(cause).toHaveText('y.add_(1)');

  await test.step('the traced cell, with its magic taken out', async () => {
    await run(1);
    await expect(cause).toBeVisible();
    await lab.output.getByRole('status').click();
    await run(2, failing.replace('bump(y)', 'bump(y + 0)'));
    await expect(marks).toHaveCount(0);
  });

  await test.step('the cell of the cause, cured on another line', async () => {
    await run(2, `%%gradtrace\n${failing}`);
    await expect(cause).toBeVisible();
    await lab.editor(1).press('Control+Home');
    for (const key of ['ArrowDown', 'End']) await lab.page.keyboard.press(key);
    await lab.page.keyboard.insertText(' + 0');
    await expect(cause).toBeVisible();
    await run(1);
    await expect(marks).toHaveCount(0);
  });

  await test.step('a cell that shows nothing once it is cured', async () => {
    await run(1, `${bump(' + 0 if cured else y')}\ncured = False\n%gradtrace on`);
    await run(2, failing);
    await expect(cause).toBeVisible();
    await run(3, 'cured = True');
    await expect(cause).toBeVisible();
    await run(2);
    await expect(lab.output).toBeHidden();
    await expect(marks).toHaveCount(0);
  });

  await test.step('the cell whose error a bare %gradtrace explained', async () => {
    await run(3, 'cured = False\n%gradtrace off');
    await run(2);
    await run(3, '%gradtrace');
    await expect(marks.first()).toBeVisible();
    await run(0, 'cured = True');
    await run(2);
    await expect(marks).toHaveCount(0);
  });
});
