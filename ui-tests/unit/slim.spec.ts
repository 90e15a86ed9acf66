import { readFileSync } from 'node:fs';
import path from 'node:path';
import { deflateSync } from 'node:zlib';
import { expect, test } from '@playwright/test';
import { TooLarge, unpack } from '../../src/model/packing';
import { slimmed } from '../../src/model/slim';
import type { TraceData } from '../../src/model/trace';
import { chain, times } from '../support/graphs';

type Json = Record<string, unknown>;

/** Digits with no pattern, which packing cannot shrink. */
const noise = (seed: number) => Math.abs(Math.sin(seed + 1) * 1e6) % 1;

function longRun(nodes: number, layerCount: number): TraceData {
  const steps = times(240, (step) => [step]);
  const layers = times(layerCount, (index) => {
    const readings = steps.map((step) => Number(noise(240 * index + step).toFixed(4)));
    return [{ name: `layer${index}`, gradient_norm: readings, update_ratio: [] }];
  });
  const history = { steps, loss: steps, reach: steps, layers, stride: 1, omitted_layers: 0 };
  const graph = chain(times(nodes, (id) => [{ gradient: { norm: noise(id) } }]));
  const health = { losses: [{ trend: 'flat' }] };
  const trace = { findings: [{ title: 'T', graph }], blind_spots: [], graph, history, health };
  return { format: 1, ...trace } as unknown as TraceData;
}

function reopened(whole: TraceData): TraceData {
  const saved = slimmed(whole);
  expect(JSON.stringify(saved, null, 2).length).toBeLessThan(500_000);
  return unpack(saved as Json) as unknown as TraceData;
}

test('a small trace stays plain, and a large one is packed whole', () => {
  expect(slimmed(longRun(10, 2))).toEqual(longRun(10, 2));
  expect(JSON.stringify(reopened(longRun(3000, 50)).findings)).toBe(
    JSON.stringify(longRun(3000, 50).findings),
  );
});

test('a long run loses steps first, keeps its last and every layer, and says so', () => {
  const { history, graph, blind_spots } = reopened(longRun(100, 800));
  expect([history.steps.length, history.steps.at(-1), history.stride]).toEqual([120, 239, 2]);
  expect(history.layers[799]?.gradient_norm).toHaveLength(120);
  expect(graph?.nodes).toHaveLength(100);
  expect(blind_spots).toEqual(['left out to keep the notebook small: some steps of the plots']);
});

test('huge graphs go whole, before findings do, and how training went stays', () => {
  const whole = longRun(1, 0);
  const graph = chain([{ name: times(50_000, (seed) => [noise(seed)]).join() }]);
  const findings = whole.findings.map((each) => ({ ...each, graph }));
  const trace = reopened({ ...whole, findings });
  expect(trace.findings).toMatchObject([{ title: 'T', graph: null }]);
  expect(trace.health.losses).toEqual([{ trend: 'flat' }]);
});

test('the sample of format 2 unpacks to that of format 1', () => {
  const [plain = {}, packed = {}] = [1, 2].map((format) => {
    const file = path.join(__dirname, `../../tests/samples/format-${format}.gradtrace`);
    return JSON.parse(readFileSync(file, 'utf8')) as Json;
  });
  const withoutNulls = (data: Json): unknown =>
    JSON.parse(JSON.stringify(data, (_, value: unknown) => value ?? undefined));
  expect(withoutNulls(unpack(packed))).toEqual(withoutNulls(plain));
});

test('unpacking stops at a limit of bytes, and of values', () => {
  for (const bulk of [Buffer.alloc(65 * 2 ** 20, ' '), Buffer.alloc(6e6, '{},')]) {
    const packed = deflateSync(bulk).toString('base64');
    expect(() => unpack({ packed })).toThrow(TooLarge);
  }
});
