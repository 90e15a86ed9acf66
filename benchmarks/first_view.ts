// How long the workbench takes from opening a page that holds a trace to painting its graph: `npm run bench`.
// Each run is a fresh page, so it includes starting the worker and compiling Graphviz.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { cpus, loadavg } from 'node:os';
import path from 'node:path';
import { test } from '@playwright/test';
import { unpack } from '../src/model/packing';
import type { Graph } from '../src/model/trace';
import { chain, times } from '../ui-tests/support/graphs';
import { traceOf } from '../ui-tests/support/programs';
import { pageWith } from '../ui-tests/support/workbench';

const RUNS = 7;

/** Runs in the page, and counts from the start of navigation. */
function watchForGraph() {
  const painted = new Promise((resolve) => {
    const check = () => {
      const boxes = document.querySelectorAll('.gv-stage .gv-box').length;
      if (boxes === 0) requestAnimationFrame(check);
      else setTimeout(() => resolve({ boxes, ms: performance.now() }));
    };
    check();
  });
  Object.assign(window, { painted });
}

const passes = times(1000, () => [{ op: 'cat' }, { op: 'linear' }, { op: 'tanh' }]);
const loop = [{ op: 'embedding' }, ...passes, { op: 'linear' }, { op: 'cross_entropy' }];
/** What a notebook keeps of a GPT-2's run. The program prints its size, and fails unless it is whole. */
function savedOutput(blocks: number) {
  const file = test.info().outputPath('saved.json');
  execFileSync('python', ['-m', 'benchmarks.saved_output', String(blocks), '--save', file], {
    cwd: path.join(__dirname, '..'),
    stdio: 'inherit',
  });
  return JSON.parse(readFileSync(file, 'utf8')) as Record<string, unknown>;
}

const TRACES: Record<string, () => object> = {
  'GPT-2, 12 blocks': () => savedOutput(12),
  'GPT-2, 100 blocks': () => savedOutput(100),
  '1,000-step RNN': () => traceOf('unrolled_rnn'),
  // The tracer merges a loop this long. Written out, it is the views that must fold it.
  '1,000-step loop, unmerged': () => ({
    format: 1,
    id: 'loop',
    status: 'finished',
    graph: chain(loop),
  }),
};

for (const [name, makeTrace] of Object.entries(TRACES)) {
  test(name, async ({ browser }) => {
    test.setTimeout(900_000);
    const trace = makeTrace();
    const url = pageWith(trace);
    const runs: { boxes: number; ms: number }[] = [];
    for (let run = 0; run < RUNS; run++) {
      const page = await browser.newPage();
      await page.addInitScript(watchForGraph);
      await page.goto(url);
      runs.push(await page.evaluate<(typeof runs)[number]>('window.painted'));
      await page.close();
    }
    const sorted = runs.map(({ ms }) => Math.round(ms)).sort((a, b) => a - b);
    const { nodes } = (('packed' in trace ? unpack(trace) : trace) as { graph: Graph }).graph;
    const calls = nodes.reduce((sum, { repeats = 1 }) => sum + repeats, 0);
    console.log(
      `${name}: ${calls} calls and tensors in ${nodes.length} nodes, drawn as ${runs[0]?.boxes} boxes; ` +
        `median ${sorted[RUNS >> 1]} ms, slowest ${sorted.at(-1)} ms ` +
        `(Chromium ${browser.version()}, ${cpus()[0]?.model}, load average ${loadavg()[0]?.toFixed(1)})`,
    );
  });
}
