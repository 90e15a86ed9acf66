import { execFileSync } from 'node:child_process';
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import path from 'node:path';
import type { TraceData } from '../../src/model/trace';

const FOLDERS = ['../programs', '../../tests/cases/founding', '../../tests/cases'];

/** A program of these tests or a case, without the comments that give its answer away. */
function sourceOf(name: string): string {
  const file = FOLDERS.map((folder) => path.join(__dirname, folder, `${name}.py`)).find(existsSync);
  if (!file) throw new Error(`There is no program named ${name}.`);
  return readFileSync(file, 'utf8').replace(/^# expect:.*\n| +# @.*/gm, '');
}

/** A program as notebook cells: the first loads gradviz, and the last is traced. */
export function cellsOf(name: string): string[] {
  const cells = sourceOf(name)
    .split('# %%\n')
    .map((cell) => cell.trim());
  return ['%load_ext gradviz', ...cells.slice(0, -1), `%%gradtrace\n${cells.at(-1)}`];
}

/** Runs `code` in a new Python process that has torch imported already, and returns what it prints. */
export function python(code: string, args: string[] = [], cwd?: string): string {
  const warm = path.join(__dirname, 'warm.py');
  return execFileSync('python', ['-S', warm, '-c', code, ...args], { cwd, encoding: 'utf8' });
}

const TRACE_FILE = `
import contextlib, runpy, gradviz
with contextlib.suppress(RuntimeError), gradviz.trace() as trace:
    runpy.run_path("train.py")
trace.save("trace.json")`;

function record(name: string): string {
  const cwd = mkdtempSync(path.join(tmpdir(), 'gradviz-'));
  try {
    writeFileSync(path.join(cwd, 'train.py'), sourceOf(name));
    python(TRACE_FILE, [], cwd);
    return readFileSync(path.join(cwd, 'trace.json'), 'utf8');
  } finally {
    rmSync(cwd, { recursive: true });
  }
}

const traces = new Map<string, string>();

/** The real trace of a program, made outside any notebook. */
export function traceOf(name: string): TraceData {
  const json = traces.get(name) ?? record(name);
  traces.set(name, json);
  return JSON.parse(json) as TraceData;
}
