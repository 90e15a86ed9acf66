// A trace's layers, as series over steps and as a tree that is folded like the modules.
import type { Finding, Graph, History, LayerHistory } from './trace';

export type Reading = History['loss'][number];

export const MEASURES = [
  'gradient_norm',
  'update_ratio',
  'activation_scale',
  'dead_share',
] as const;
export type Measure = (typeof MEASURES)[number];

export interface Series {
  steps: readonly number[];
  readings: readonly Reading[];
}

export interface Layer extends LayerHistory {
  series: Record<Measure, Series>;
}

/** A module with all the `layers` in it or, with no children, one layer. */
export interface Branch {
  key: string;
  label: string;
  layers: Layer[];
  children: Branch[];
}

const MAX_DEPTH = 24;
const ROWS_AT_FIRST = 30;

/** A step in which nothing that its optimizer trains was measured must not make a layer look dead. */
export function layersOf({ layers, steps, activation_steps }: History): Layer[] {
  const measured = new Set<string>();
  for (const layer of layers) {
    for (const measure of ['gradient_norm', 'update_ratio'] as const) {
      layer[measure].forEach((reading, at) => {
        if (reading !== null) measured.add(`${measure} ${layer.objective} ${at}`);
      });
    }
  }
  return layers.map((layer) => {
    const seriesOf = (measure: Measure, all: number[]): Series => {
      const readings = layer[measure].slice(0, all.length);
      const isKept = (_: unknown, at: number) =>
        readings[at] !== null ||
        measured.has(`${measure} ${layer.objective} ${at}`) ||
        (measure === 'gradient_norm' && layer.objective === null);
      return {
        steps: all.slice(0, readings.length).filter(isKept),
        readings: readings.filter(isKept),
      };
    };
    const series = {
      gradient_norm: seriesOf('gradient_norm', steps),
      update_ratio: seriesOf('update_ratio', steps),
      activation_scale: seriesOf('activation_scale', activation_steps),
      dead_share: seriesOf('dead_share', activation_steps),
    };
    return { ...layer, series };
  });
}

/** The index of the last step up to `step`, or -1. Null asks for the last of all. */
export function indexAt(steps: readonly number[], step: number | null): number {
  return steps.findLastIndex((each) => step === null || each <= step);
}

/** Undefined where nothing had been measured by then. */
export function readingAt({ steps, readings }: Series, step: number | null): Reading | undefined {
  return readings[indexAt(steps, step)];
}

/** The path of each module around a layer, outermost first, and then its own. */
export function pathsTo(name: string): string[] {
  const ends = [...name.matchAll(/\[[^[\]]*\]|[^.[]+/g)].map((part) => part.index + part[0].length);
  return [
    ...ends
      .slice(0, -1)
      .slice(0, MAX_DEPTH)
      .map((end) => name.slice(0, end)),
    name,
  ];
}

export function leafOf(layer: Layer, label = layer.name): Branch {
  return { key: `layer ${layer.name}`, label, layers: [layer], children: [] };
}

/** A module that holds only one thing shares its row. */
export function treeOf(layers: Layer[]): Branch[] {
  const paths = new Map(layers.map((layer) => [layer, pathsTo(layer.name)]));
  const branches = (members: Layer[], depth: number, parent: string): Branch[] => {
    const groups = new Map<string | Layer, Layer[]>();
    for (const layer of members) {
      const key = paths.get(layer)?.[depth] ?? layer;
      if (!groups.get(key)?.push(layer)) groups.set(key, [layer]);
    }
    return [...groups].flatMap(([path, inside]) => {
      if (typeof path !== 'string') return leafOf(path, OWN);
      if (inside.length === 1) return inside.map((one) => leafOf(one, within(parent, one.name)));
      const next = new Set(inside.map((layer) => paths.get(layer)?.[depth + 1] ?? layer));
      if (next.size === 1) return branches(inside, depth + 1, parent);
      const children = branches(inside, depth + 1, path);
      return { key: path, label: within(parent, path), layers: inside, children };
    });
  };
  return branches(layers, 0, '');
}

/** The label of the parameters that a module has beside its submodules. */
export const OWN = '(its own)';

/** An index alone would say too little, so it keeps the name of its list. */
function within(parent: string, path: string): string {
  const start = path[parent.length] === '[' ? parent.lastIndexOf('.') + 1 : parent.length;
  return path.slice(start).replace(/^\./, '');
}

/** The outermost modules, and as many more levels as fit on a screen. */
export function openAtFirst(tree: Branch[]): Set<string> {
  const open = new Set<string>();
  let rows = tree.length;
  for (let level = tree; level.length > 0; level = level.flatMap(({ children }) => children)) {
    rows += level.reduce((sum, { children }) => sum + children.length, 0);
    if (rows > ROWS_AT_FIRST && level !== tree) break;
    for (const { key } of level) open.add(key);
  }
  return open;
}

/** `layer3.0.conv1`, as torch writes it, finds `layer3[0].conv1`. Each word must be in the name. */
export function matching(layers: Layer[], query: string): Layer[] {
  const dotted = (text: string) =>
    text.toLowerCase().replaceAll('[', '.').replaceAll(/\]\.?/g, '.').replaceAll(/['"]/g, '');
  const words = dotted(query).split(/\s+/);
  return layers.filter(({ name }) => words.every((word) => dotted(`${name}]`).includes(word)));
}

/** NaN and Inf come first in either direction, and layers with no reading last. */
export function sortedBy(layers: Layer[], measure: Measure, step: number | null, sign: number) {
  const rank = (reading: Reading | undefined) =>
    typeof reading === 'number' ? sign * reading : reading ? -Infinity : Infinity;
  return layers
    .map((layer) => ({ layer, rank: rank(readingAt(layer.series[measure], step)) }))
    .sort((a, b) => Number(a.rank > b.rank) - Number(a.rank < b.rank))
    .map(({ layer }) => layer);
}

function isIn(path: string, module: string): boolean {
  return path === module || path.startsWith(`${module}.`) || path.startsWith(`${module}[`);
}

/** The innermost layer that holds the first of the finding's parameters, or the first in its module. */
export function layerNamedBy(finding: Finding | null, { layers }: History) {
  for (const each of finding?.names ?? []) {
    const holders = layers.filter(({ name }) => isIn(each, name));
    const innermost = holders.sort((a, b) => b.name.length - a.name.length)[0];
    const found = innermost ?? layers.find(({ name }) => isIn(name, each));
    if (found) return found;
  }
  return undefined;
}

/** The call that takes one of the layer's parameters, or else a call in its module. */
export function nodeOf(layer: string, graph: Graph | null): number | undefined {
  if (!graph) return undefined;
  const isOwn = (name: string | null) => name !== null && pathsTo(name).slice(-2).includes(layer);
  const own = graph.nodes.filter(({ kind, name }) => kind === 'parameter' && isOwn(name));
  const ids = new Set(own.map(({ id }) => id));
  const users = new Set(graph.edges.filter(({ source }) => ids.has(source)).map((e) => e.target));
  const calls = graph.nodes.filter(({ kind, module }) => kind === 'operation' && module === layer);
  return (calls.find(({ id }) => users.has(id)) ?? own[0] ?? calls.at(-1))?.id;
}
