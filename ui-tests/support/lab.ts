import { expect, galata, test as base, type IJupyterLabPageFixture } from '@jupyterlab/galata';
import type { LabShell } from '@jupyterlab/application';
import type { Locator, Page } from '@playwright/test';

export const MIME_TYPE = 'application/vnd.gradviz.trace+json';

export const SETTINGS = {
  ...galata.DEFAULT_SETTINGS,
  // Galata names fonts that most machines lack.
  '@jupyterlab/apputils-extension:themes': {},
};

type Cell = string | { source: string; outputs: object[] };

/** `kernel` is whether the notebook gets one, or the id of a running one to share. */
type Opening = { name?: string; kernel?: boolean | string };

/** JupyterLab as a user drives it. */
export class Lab {
  private opened = '';

  constructor(
    readonly page: IJupyterLabPageFixture,
    private readonly folder: string,
  ) {}

  /** The notebook that was opened last. */
  get notebook(): Locator {
    return this.page.getByRole('tabpanel', { name: this.opened });
  }

  /** The last workbench among the notebook's outputs. */
  get output(): Locator {
    return this.notebook.getByRole('region', { name: 'Gradient trace' }).last();
  }

  get sidebar(): Locator {
    return this.page.getByRole('region', { name: 'gradviz sidebar' });
  }

  editor(cell: number): Locator {
    return this.notebook
      .locator(`.jp-Cell[data-windowed-list-index="${cell}"]`)
      .getByRole('textbox');
  }

  async write(name: string, text = ''): Promise<void> {
    await this.page.contents.uploadContent(text, 'text', `${this.folder}/${name}`);
  }

  async open(
    cells: Cell[],
    { name = 'training.ipynb', kernel = true }: Opening = {},
  ): Promise<void> {
    const notebook = {
      nbformat: 4,
      nbformat_minor: 5,
      metadata: { kernelspec: { name: 'python3', display_name: 'Python 3', language: 'python' } },
      cells: cells.map((cell, index) => ({
        id: `cell-${index}`,
        cell_type: 'code',
        metadata: {},
        execution_count: null,
        ...(typeof cell === 'string' ? { source: cell, outputs: [] } : cell),
      })),
    };
    await this.write(name, JSON.stringify(notebook));
    await this.reopen({ name, kernel });
  }

  async reopen({ name = 'training.ipynb', kernel = true }: Opening = {}): Promise<void> {
    this.opened = name;
    const kernelPreference = kernel
      ? { ...(kernel !== true && { id: kernel }) }
      : { shouldStart: false, canStart: false, shouldReuse: false };
    await this.page.evaluate(
      async (args) => {
        const panel = (await window.jupyterapp.commands.execute('docmanager:open', args)) as {
          id: string;
          revealed: Promise<void>;
          sessionContext: { ready: Promise<void> };
        };
        await panel.revealed;
        if (!('canStart' in args.kernelPreference)) await panel.sessionContext.ready;
        // Activation is deferred, and that of a notebook opened just before can come later.
        const { shell } = window.jupyterapp;
        do {
          shell.activateById(panel.id);
          await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
        } while (shell.currentWidget?.id !== panel.id);
      },
      { path: `${this.folder}/${name}`, kernelPreference },
    );
  }

  async kernelId(): Promise<string> {
    const response = await this.page.request.get('/api/sessions');
    const sessions = (await response.json()) as { path: string; kernel: { id: string } }[];
    return sessions.find(({ path }) => path === `${this.folder}/${this.opened}`)?.kernel.id ?? '';
  }

  /** Starts a command. One that runs cells or opens a dialog may not end for a long time. */
  async start(command: string, args = {}): Promise<void> {
    await this.page.evaluate(
      ([id, options]) => void window.jupyterapp.commands.execute(id, options),
      [command, args] as const,
    );
  }

  async finish(command: string): Promise<void> {
    await this.page.evaluate(
      async (id) => void (await window.jupyterapp.commands.execute(id)),
      command,
    );
  }

  async runAll(): Promise<void> {
    await this.start('notebook:run-all-cells');
  }

  /** Saves the notebook, and returns what the server then holds. */
  async save(name = 'training.ipynb'): Promise<unknown> {
    await this.finish('docmanager:save');
    const response = await this.page.request.get(`/api/contents/${this.folder}/${name}`);
    return ((await response.json()) as { content: unknown }).content;
  }

  async showSidebar(): Promise<void> {
    await this.finish('gradviz:show-sidebar');
    await expect(this.sidebar).toBeVisible();
  }

  async confirm(button: string): Promise<void> {
    await this.page.getByRole('dialog').getByRole('button', { name: button }).click();
  }
}

async function waitForApp(page: Page): Promise<void> {
  await page.waitForFunction(() => 'jupyterapp' in window && 'galata' in window);
  await page.evaluate(async () => void (await window.jupyterapp.restored));
  await page.locator('#jupyterlab-splash').waitFor({ state: 'detached' });
}

/** Sends the settings that a test saves past Galata, to the server. Returns what clears them. */
async function saveSettingsOnServer(page: Page): Promise<() => Promise<unknown>> {
  const saved = new Set<string>();
  await page.route(/\/api\/settings\/./, (route, request) => {
    const url = request.url().replace(/\?.*/, '');
    if (request.method() === 'PUT') saved.add(url);
    return saved.has(url) ? route.continue() : route.fallback();
  });
  return () => Promise.all([...saved].map((url) => page.request.put(url, { data: { raw: '{}' } })));
}

export const test = base.extend<{ lab: Lab }>({
  // Galata's own wait expects the launcher, which a restored workspace does not show.
  // eslint-disable-next-line no-empty-pattern -- Playwright reads a fixture's needs from the pattern
  waitForApplication: async ({}, use) => {
    await use(waitForApp);
  },
  // Galata gives JupyterLab 15 s to start, which a busy machine can miss.
  autoGoto: false,
  page: async ({ page, tmpPath, browserName }, use) => {
    const clearSettings = browserName === 'firefox' ? await saveSettingsOnServer(page) : undefined;
    Object.assign(page, { waitForAppStarted: () => waitForApp(page) });
    await page.goto(`tree/${tmpPath}?reset`);
    await use(page);
    await clearSettings?.();
  },
  // Galata's stand-in for the kernels API chokes on the empty reply to an interrupt.
  kernels: null,
  // These stand-ins read the bodies of requests, which Firefox does not give. The server does their work.
  mockState: async ({ browserName }, use) => use(browserName !== 'firefox'),
  mockConfig: async ({ browserName }, use) => use(browserName !== 'firefox'),
  sessions: async ({ request }, use) => {
    await use(null);
    const sessions = (await (await request.get('/api/sessions')).json()) as { id: string }[];
    await Promise.all(sessions.map(({ id }) => request.delete(`/api/sessions/${id}`)));
  },
  mockSettings: SETTINGS,
  lab: async ({ page, tmpPath }, use) => {
    const errors: string[] = [];
    page.on('pageerror', ({ stack = '' }) => stack.includes('gradviz') && errors.push(stack));
    await page.evaluate(() => (window.jupyterapp.shell as LabShell).collapseLeft());
    await use(new Lab(page, tmpPath));
    expect(errors).toEqual([]);
  },
});

export { expect };
