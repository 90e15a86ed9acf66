import { expect, test } from '@playwright/test';
import { layersOf, matching, sortedBy, treeOf, type Branch } from '../../src/model/layers';
import type { History } from '../../src/model/trace';

function layers(gradients: Record<string, unknown>) {
  const none = { update_ratio: [], activation_scale: [], dead_share: [], objective: null };
  const all = Object.entries(gradients).map(([name, norm]) => ({
    name,
    gradient_norm: [norm],
    ...none,
  }));
  return layersOf({ steps: [0], activation_steps: [], layers: all } as unknown as History);
}

const named = (...names: string[]) => layers(Object.fromEntries(names.map((name) => [name, 1])));

test('the tree follows the modules, and a module with one thing in it shares its row', () => {
  const outline = ({ label, children }: Branch): unknown =>
    children.length > 0 ? { [label]: children.map(outline) } : label;
  const tree = treeOf(
    named('m.net.h[0].att', 'm.net.h[0].att.out', 'm.net.h[1].fc', "m.net.heads['a.b']", 'w'),
  );
  expect(tree.map(outline)).toEqual([
    { 'm.net': [{ h: [{ 'h[0].att': ['(its own)', 'out'] }, 'h[1].fc'] }, "heads['a.b']"] },
    'w',
  ]);
});

test('a search takes either way to write an index, and several words', () => {
  const all = named('net.layer3[0].conv1', 'net.layer3[1]', 'net.layer3[10].conv1');
  const found = (query: string) => matching(all, query).map(({ name }) => name);
  expect(found('layer3.0.conv1')).toEqual(['net.layer3[0].conv1']);
  expect(found('layer3[1]')).toEqual(['net.layer3[1]']);
  expect(found('CONV 10')).toEqual(['net.layer3[10].conv1']);
});

test('NaN sorts first and no reading last, in both directions', () => {
  const all = layers({ none: null, large: 5, nan: 'nonfinite', zero: 0 });
  const order = (sign: number) => sortedBy(all, 'gradient_norm', null, sign).map((e) => e.name);
  expect(order(1)).toEqual(['nan', 'zero', 'large', 'none']);
  expect(order(-1)).toEqual(['nan', 'large', 'zero', 'none']);
});
