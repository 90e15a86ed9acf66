import { expect, test, type Lab } from '../support/lab';
import { cellsOf } from '../support/programs';

function sourcesOf(lab: Lab): Promise<string[]> {
  return lab.page.evaluate(() => {
    const panel = [...window.jupyterapp.shell.widgets('main')].find(({ title }) =>
      title.label.endsWith('.ipynb'),
    ) as unknown as { model: { cells: Iterable<{ sharedModel: { getSource: () => string } }> } };
    return [...panel.model.cells].map(({ sharedModel }) => sharedModel.getSource());
  });
}

test('a failing cell goes through Verify, Apply and a clean run to Undo', async ({ lab, page }) => {
  const cells = [...cellsOf('next_word_lstm'), ''];
  await lab.open(cells);
  await lab.showSidebar();
  await lab.runAll();
  await expect(lab.sidebar.getByRole('status')).toHaveText('Failed');
  const fix = lab.sidebar.getByRole('region', { name: /^Fix: / }).first();
  const button = (name: string) => fix.getByRole('button', { name, exact: true });
  const verification = fix.getByRole('group', { name: 'Verify' });
  const application = fix.getByRole('group', { name: 'Apply' });
  await expect(fix.getByRole('insertion').filter({ hasText: 'detach' })).toBeVisible();
  await expect(fix.getByRole('deletion').filter({ hasText: 'retain_graph' })).toBeVisible();

  await test.step('Verify warns first, can be cancelled, and changes nothing', async () => {
    await button('Verify…').click();
    await expect(verification).toContainText(/Cell 2.*Cell 3.*cannot catch/s);
    await expect(verification.getByRole('checkbox', { name: 'Cell 3' })).toBeDisabled();
    await verification.getByRole('checkbox', { name: 'Cell 2' }).uncheck();
    await button('Run and verify').click();
    await expect(verification).toContainText('NameError', { timeout: 120_000 });
    await button('Verify…').click();
    await button('Run and verify').click();
    await expect(verification).toContainText('without the fix');
    await button('Cancel').click();
    await expect(verification).toBeHidden();

    await button('Verify…').click();
    await button('Run and verify').click();
    await expect(verification).toContainText('Resolved', { timeout: 120_000 });
    await expect(verification.getByRole('row', { name: /^Loss/ })).toContainText('→');
    expect(await sourcesOf(lab)).toEqual(cells);
  });

  await test.step('Apply refuses a cell that has changed', async () => {
    await lab.editor(2).press('Control+End');
    await page.keyboard.insertText('\nprint(error)');
    await button('Apply').click();
    await expect(application).toContainText('Cell 3 has changed since the trace');
    await lab.editor(2).press('Control+z');
    expect(await sourcesOf(lab)).toEqual(cells);
  });

  await test.step('Apply edits the cell, and its own Undo takes that back', async () => {
    await button('Apply').click();
    await expect(application).toContainText('Cell 3 has the fix');
    await button('Undo').click();
    expect(await sourcesOf(lab)).toEqual(cells);
    await button('Apply').click();
    await expect(lab.editor(2)).toContainText('detach');
  });

  await test.step('the cell runs clean, and one Undo in the editor restores it', async () => {
    await lab.editor(2).press('Control+Enter');
    await expect(lab.output.getByRole('status')).toHaveText('Finished');
    await expect(lab.output).toContainText('No problems found');
    await lab.editor(2).press('Control+z');
    expect(await sourcesOf(lab)).toEqual(cells);
  });

  await test.step('the switch traces every cell, and follows the magic', async () => {
    const everyCell = lab.sidebar.getByRole('switch', { name: 'Trace every cell' });
    await everyCell.click();
    await expect(everyCell).toBeChecked();
    await lab
      .editor(3)
      .fill('hidden = net.head.weight.exp()\nhidden += 1\nhidden.sum().backward()');
    await lab.editor(3).press('Control+Enter');
    await expect(lab.sidebar.getByRole('article')).toContainText('hidden += 1');
    await lab.editor(3).fill('%gradtrace off');
    await lab.editor(3).press('Control+Enter');
    await expect(everyCell).not.toBeChecked();
  });
});
