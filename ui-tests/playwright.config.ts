import { existsSync } from 'node:fs';
import { tmpdir } from 'node:os';
import path from 'node:path';
import { defineConfig } from '@playwright/test';

const port = process.env.GRADVIZ_TEST_PORT ?? '8931';
const support = path.join(__dirname, 'support');
const baseURL = `http://127.0.0.1:${port}`;

// The models are tiny; more threads would only compete with the browser.
process.env.OMP_NUM_THREADS ??= '1';
process.env.GRADVIZ_WARM_SOCKET ??= path.join(tmpdir(), `gradviz-${process.pid}.sock`);

/** Undefined leaves the choice to Playwright, which fails if it has no browser of its own. */
function onPath(...names: string[]): string | undefined {
  const folders = (process.env.PATH ?? '').split(path.delimiter);
  return names
    .flatMap((name) => folders.map((folder) => path.join(folder, name)))
    .find((file) => existsSync(file));
}

const chromium = process.env.GRADVIZ_CHROMIUM || onPath('chromium', 'chromium-browser');
const firefox = process.env.GRADVIZ_FIREFOX || onPath('firefox', 'firefox-esr');

export default defineConfig({
  outputDir: 'results',
  reporter: 'list',
  forbidOnly: true,
  workers: 1,
  timeout: 180_000,
  expect: { timeout: 45_000 },
  use: {
    baseURL,
    viewport: { width: 1440, height: 900 },
    actionTimeout: 45_000,
    screenshot: 'only-on-failure',
    // Each test still loads its page anew, but in a tab that has compiled the scripts before.
    reuseContext: true,
    launchOptions: { executablePath: chromium },
  },
  projects: [
    { name: 'unit', testDir: 'unit' },
    { name: 'browser', testDir: 'browser' },
    {
      name: 'firefox',
      testDir: 'browser',
      // This channel drives an ordinary Firefox, over WebDriver BiDi. Playwright is held at 1.64,
      // since later ones send a command that Firefox 157 does not know.
      use: {
        browserName: 'firefox',
        channel: 'moz-firefox',
        reuseContext: false,
        launchOptions: { executablePath: firefox },
      },
    },
    { name: 'screenshots', testMatch: 'screenshots.ts', use: { deviceScaleFactor: 1.5 } },
    { name: 'benchmark', testDir: '../benchmarks', testMatch: 'first_view.ts' },
  ],
  webServer: [
    {
      command: 'python support/warm.py serve',
      wait: { stdout: /listening/ },
      gracefulShutdown: { signal: 'SIGTERM', timeout: 10_000 },
    },
    {
      command: `jupyter lab --config jupyter_server_config.py --port ${port}`,
      // The kernel in support/kernels is forked from the warm Python.
      env: { JUPYTER_PATH: [support, process.env.JUPYTER_PATH ?? []].flat().join(path.delimiter) },
      url: `${baseURL}/lab`,
      timeout: 120_000,
      stderr: 'ignore',
      // A kill would leave the kernels behind.
      gracefulShutdown: { signal: 'SIGTERM', timeout: 10_000 },
    },
  ],
});
