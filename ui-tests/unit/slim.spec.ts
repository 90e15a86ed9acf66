import { expect, test } from '@playwright/test';
import { slimmed } from '../../src/model/slim';
import type { TraceData } from '../../src/model/trace';
import { chain, times } from '../support/graphs';

function longRun(nodes: number): TraceData {
  const steps = times(240, (step) => [step]);
  const readings = steps.map((step) => 0.0001234 + step);
  const layers = times(48, (index) => [
    { name: `layer${index}`, gradient_norm: readings, update_ratio: readings },
  ]);
  const history = { steps, loss: readings, reach: steps, layers, stride: 1, omitted_layers: 0 };
  const graph = chain(times(nodes, () => [{}]));
  const health = { losses: [{ trend: 'flat' }] };
  const trace = { findings: [{ title: 'T', graph }], blind_spots: [], graph, history, health };
  return trace as unknown as TraceData;
}

test('a long run loses steps first, keeps its last, and says so', () => {
  const { history, graph, blind_spots } = slimmed(longRun(100));
  expect([history.steps.length, history.steps.at(-1), history.stride]).toEqual([48, 239, 5]);
  expect(history.layers[0]?.gradient_norm).toHaveLength(48);
  expect(graph?.nodes).toHaveLength(100);
  expect(blind_spots).toEqual(['left out to keep the notebook small: some steps of the plots']);
});

test('huge graphs go before findings do, and how training went stays', () => {
  const trace = slimmed(longRun(5000));
  expect(JSON.stringify(trace, null, 2).length).toBeLessThan(500_000);
  expect(trace.findings).toMatchObject([{ title: 'T', graph: null }]);
  expect(trace.health.losses).toEqual([{ trend: 'flat' }]);
});
