import { expect, test } from '@playwright/test';
import type { Graph } from '../../src/model/trace';
import { boxCaption } from '../../src/view/graph/captions';
import { findNodes } from '../../src/view/graph/findNodes';
import { causeScene } from '../../src/view/graph/scene/causeScene';
import { isGroup, outlineOf, type Part } from '../../src/view/graph/scene/outline';
import type { Scene } from '../../src/view/graph/scene/scene';
import { wholeScene, type Folding } from '../../src/view/graph/scene/wholeScene';
import { chain, edge, node, times } from '../support/graphs';

function sceneOf(graph: Graph, folding: Partial<Folding> = {}): Scene {
  const plain = { choices: new Map(), wanted: new Set<number>(), parameters: false, maxBoxes: 300 };
  return wholeScene(graph, outlineOf(graph), { ...plain, ...folding });
}

const titles = (graph: Graph, { boxes }: Scene) =>
  boxes.map((box) => boxCaption(box, graph, null)[0]?.text);
const keysOf = (parts: Part[]): string[] =>
  parts.filter(isGroup).flatMap(({ key, children }) => [key, ...keysOf(children)]);

const blocks = chain([
  { op: 'embedding', module: 'net.embed' },
  ...times(12, (index) => [
    { op: 'linear', module: `net.blocks[${index}].up` },
    { op: 'add', module: `net.blocks[${index}]` },
  ]),
  { op: 'cross_entropy' },
]);
const loop = chain([
  ...times(1000, () => [{ op: 'cat' }, { op: 'linear' }, { op: 'tanh' }]),
  { op: 'mean' },
]);

test('like blocks collapse with a count', () => {
  expect(titles(blocks, sceneOf(blocks))).toEqual([
    'net.embed',
    'net.blocks[0–11] ×12',
    'cross_entropy',
  ]);
});

test('search takes a path in either spelling, and whole names first', () => {
  const graph = chain([
    { kind: 'parameter', name: 'net.layer3[1].conv1.weight', module: 'net.layer3[1].conv1' },
    { module: 'net.layer3[10].conv1' },
    { module: 'net.layer3[1].conv1' },
    { module: "net.heads['box']" },
  ]);
  const found = (query: string) => findNodes(graph, query).map(({ id }) => id);
  expect(found('layer3.1.conv1')).toEqual([2, 0]);
  expect(found('Layer3[1]')).toEqual([2, 0, 1]);
  expect(found('heads.box')).toEqual([3]);
  expect(found('[')).toEqual([]);
});

test('the body of a model opens, without what its blocks make for themselves', () => {
  const graph = chain([
    ...times(5, () => [{ module: 'net.body' }]),
    ...times(12, (index) => times(10, () => [{ op: 'linear', module: `net.body.h[${index}]` }])),
    ...times(9, () => [{ module: 'net' }]),
  ]);
  graph.nodes.push(node(999, { kind: 'input', name: 'keys', module: 'net.body.h[0]' }));
  graph.edges.push(edge(999, 5));
  const shown = titles(graph, sceneOf(graph));
  expect(shown.slice(4, 7)).toEqual(['op4', 'net.body.h[0–11] ×12', 'op125']);
  expect(shown).not.toContain('keys');
});

test('a module’s buffers are drawn only with the parameters', () => {
  const input = (id: number, name: string) => node(id, { kind: 'input', name });
  const nodes = [input(0, 'batch.x'), input(1, 'norm.running_var'), node(2, { module: 'norm' })];
  const graph = { ...chain([]), nodes, edges: [edge(0, 2), edge(1, 2)] };
  expect(titles(graph, sceneOf(graph))).toEqual(['batch.x', 'norm']);
  expect(titles(graph, sceneOf(graph, { parameters: true }))).toContain('norm.running_var');
});

test('a block that differs stays out of the repeat', () => {
  const nodes = blocks.nodes.map((each) => (each.id === 23 ? { ...each, op: 'conv1d' } : each));
  const graph = { ...blocks, nodes };
  expect(titles(graph, sceneOf(graph))).toContain('net.blocks[0–10] ×11');
});

test('an unrolled loop collapses, and opens onto its first pass, the middle and its last', () => {
  const scene = sceneOf(loop);
  expect(titles(loop, scene)).toEqual(['Repeated ×1,000', 'mean']);
  const opened = sceneOf(loop, { choices: new Map([[scene.boxes[0]?.id ?? '', true]]) });
  expect(
    opened.boxes.filter(({ group }) => group?.kind === 'repeat').map(({ group }) => group?.count),
  ).toEqual([998]);
});

test('a wanted node is drawn from deep in a loop, and every other node is in one box', () => {
  const { boxes } = sceneOf(loop, { wanted: new Set([1501]) });
  expect(boxes.find(({ id }) => id === 'node:1501')).toBeDefined();
  expect(boxes.length).toBeLessThan(50);
  expect(boxes.flatMap(({ nodes }) => nodes)).toEqual(loop.nodes);
});

test('opening everything stops at the size limit, and says so', () => {
  const choices = new Map(keysOf(outlineOf(loop)).map((key) => [key, true]));
  const scene = sceneOf(loop, { choices, maxBoxes: 100 });
  expect(scene.boxes.length).toBeLessThanOrEqual(100);
  expect(scene.limited).toBe(true);
  expect(sceneOf(loop).limited).toBe(false);
});

test('a long stretch with no pattern is folded into ranges', () => {
  expect(sceneOf(chain(times(5000, () => [{}]))).boxes).toHaveLength(10);
});

test('folding outlives a change of step number', () => {
  const inSteps = (first: number) => chain(times(4, (index) => [{ step: first + (index >> 1) }]));
  expect(keysOf(outlineOf(inSteps(7)))).toEqual(keysOf(outlineOf(inSteps(8))));
});

test('one operation’s parameters share a box, drawn on request', () => {
  const graph = chain([{ op: 'linear' }]);
  graph.nodes.push(node(1, { kind: 'parameter' }), node(2, { kind: 'parameter' }));
  graph.edges.push(edge(1, 0), edge(2, 0));
  expect(sceneOf(graph).boxes).toHaveLength(1);
  expect(sceneOf(graph, { parameters: true }).boxes.map(({ nodes }) => nodes.length)).toEqual([
    2, 1,
  ]);
});

test('the cause view bridges hidden stretches, and leaves out detours', () => {
  const graph = chain(times(7, () => [{}]));
  graph.nodes.push(node(7));
  graph.edges.push(edge(0, 7), edge(7, 6));
  const { links } = causeScene(graph, [0, 3, 6], 300);
  expect(links.map(({ source, target, skipped }) => [source, target, skipped])).toEqual([
    ['node:0', 'node:3', [1, 2]],
    ['node:3', 'node:6', [4, 5]],
  ]);
});

test('like calls on the same input share a box in the cause view', () => {
  const graph = chain([{}, { op: 'getitem' }, {}]);
  graph.nodes.push(node(3, { op: 'getitem' }));
  graph.edges.push(edge(0, 3), edge(3, 2));
  expect(titles(graph, causeScene(graph, [0, 1, 2, 3], 300))).toEqual(['op0', 'getitem ×2', 'op2']);
});

test('the cause view’s parameters share a box, named after the first that was wanted', () => {
  const graph = chain([{}]);
  graph.nodes.push(...[1, 2, 3].map((id) => node(id, { kind: 'parameter' })));
  expect(titles(graph, causeScene(graph, [2, 0, 1, 3], 300))).toEqual(['op2', 'op0']);
});

test('a bridge over a cut carries no gradient', () => {
  const graph = {
    ...chain(times(3, () => [{}])),
    edges: [edge(0, 1), edge(1, 2, { detached: true })],
  };
  expect(causeScene(graph, [0, 2], 300).links).toMatchObject([{ detached: true }]);
});

test('cycles and edges to unknown nodes do no harm', () => {
  const graph = chain(times(3, () => [{}]));
  graph.edges.push(edge(2, 0), edge(1, 1), edge(1, 99));
  expect(causeScene(graph, [0, 2], 300).links).toHaveLength(2);
  expect(sceneOf(graph).links).toHaveLength(4);
});
