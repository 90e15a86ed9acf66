// Arranges a graph's operations as a tree of things that fold: steps, modules, repeats and ranges.
import type { Graph, Node } from '../../../model/trace';
import { findRepeat } from './repeats';

/** No group has more children, so that opening one never floods the view. */
const MAX_CHILDREN = 24;
const RANGES = 10;

export interface Group {
  key: string;
  kind: 'step' | 'module' | 'repeat' | 'pass' | 'range';
  title: string;
  /** How many like passes a repeat stands for; 1 for other groups. */
  count: number;
  children: Part[];
  nodes: Node[];
}

export type Part = Group | Node;

export const isGroup = (part: Part): part is Group => 'children' in part;
export const nodesOf = (part: Part): Node[] => (isGroup(part) ? part.nodes : [part]);

/** Parameters and inputs are outside the tree: they are drawn beside whatever uses them. */
export const isLeaf = ({ kind }: Node) => kind === 'parameter' || kind === 'input';

const modulesOf = new WeakMap<Graph, Set<string | null>>();

/** A buffer, or another tensor that a module holds. The trace tells them only by their names. */
export function isModuleState({ kind, name }: Node, graph: Graph): boolean {
  const owner = kind === 'input' && /^(.+)\.\w+$/.exec(name ?? '')?.[1];
  const modules = modulesOf.get(graph) ?? new Set(graph.nodes.map(({ module }) => module));
  modulesOf.set(graph, modules);
  return !!owner && modules.has(owner);
}

export function stepTitle(step: number | null): string {
  return step === null ? 'Before the trace' : `Step ${step}`;
}

/** Equal for parts that ran the same operations from the same lines. */
const signatures = new WeakMap<Part, string>();

export function outlineOf(graph: Graph): Part[] {
  const steps = new Map<number | null, Node[]>();
  for (const node of graph.nodes.filter((each) => !isLeaf(each))) {
    // Not the place's index: like blocks have places that differ in their module alone.
    const place = node.place === null ? undefined : graph.places[node.place];
    signatures.set(node, `${node.op}@${place?.line}:${place?.column}`);
    const members = steps.get(node.step) ?? [];
    steps.set(node.step, members);
    members.push(node);
  }
  if (steps.size <= 1) return byModule([...steps.values()].flat(), 0);
  return fold(
    [...steps].map(([step, nodes]) => group('step', stepTitle(step), byModule(nodes, 0))),
  );
}

function group(kind: Group['kind'], title: string, children: Part[], count = 1): Group {
  const nodes = children.flatMap(nodesOf);
  // Step numbers move on while a cell trains, so they stay out of the key.
  const name = kind === 'module' ? title : nodes.length;
  return { key: `${kind}:${nodes[0]?.id}:${name}`, kind, title, count, children, nodes };
}

/** One group for each unbroken run of operations in a module, which is one call of it. */
function byModule(nodes: Node[], depth: number): Part[] {
  const runs: { path: string | null; nodes: Node[] }[] = [];
  for (const node of nodes) {
    const segments = node.module ? node.module.split(/(?=[.[])/) : [];
    const path = segments.length > depth ? segments.slice(0, depth + 1).join('') : null;
    const last = runs.at(-1);
    if (last?.path === path) last.nodes.push(node);
    else runs.push({ path, nodes: [node] });
  }
  return fold(
    runs.flatMap(({ path, nodes: members }) => {
      if (path === null) return members;
      const children = byModule(members, depth + 1);
      return children.length === 1 ? children : [group('module', path, children)];
    }),
  );
}

function signature(part: Part): string {
  if (isGroup(part) && !signatures.has(part)) {
    signatures.set(part, `(${part.children.map(signature).join()})`);
  }
  return signatures.get(part) ?? '';
}

function fold(parts: Part[]): Part[] {
  const sequence = parts.map(signature);
  const folded: Part[] = [];
  for (let start = 0; start < parts.length;) {
    const { period, count } = findRepeat(sequence, start);
    const run = parts.slice(start, start + period * count);
    // A short thing done twice reads better written out.
    const worthFolding =
      count > 2 || (count === 2 && !isStep(run[0]) && run.flatMap(nodesOf).length >= 16);
    if (worthFolding) folded.push(repeat(chunks(run, period).map(pass), 0));
    else folded.push(...run.slice(0, 1));
    start += worthFolding ? run.length : 1;
  }
  return inRanges(folded);
}

const isStep = (part: Part | undefined) =>
  part !== undefined && isGroup(part) && part.kind === 'step';

function pass(parts: Part[], index: number): Part {
  const [only] = parts;
  return only && parts.length === 1 ? only : group('pass', `Pass ${index + 1}`, fold(parts));
}

/** A few blocks open onto them all. More open onto the first, the last, and the rest in tenths. */
function repeat(passes: Part[], depth: number): Part {
  const [first] = passes;
  if (first && passes.length === 1) return first;
  const isStack = first && isGroup(first) && first.kind === 'module';
  const pieces =
    isStack && passes.length <= MAX_CHILDREN
      ? chunks(passes, 1)
      : depth === 0
        ? [passes.slice(0, 1), passes.slice(1, -1), passes.slice(-1)].filter(({ length }) => length)
        : chunks(passes, Math.ceil(passes.length / RANGES));
  const children = pieces.map((piece) => repeat(piece, depth + 1));
  return group('repeat', repeatTitle(passes, depth), children, passes.length);
}

function repeatTitle(passes: Part[], depth: number): string {
  const [first = '', last = ''] = [passes[0], passes.at(-1)].map((part) =>
    part && isGroup(part) ? part.title : (part?.module ?? part?.op),
  );
  if (first === last) return first;
  if (depth === 0 && first === 'Pass 1') return 'Repeated';
  const [from, to] = [first, last].map((title) => /^(.*?)(\d+)(\]?)$/.exec(title));
  return from && to && from[1] === to[1] ? `${from[1]}${from[2]}–${to[2]}${to[3]}` : `${first} …`;
}

function inRanges(parts: Part[]): Part[] {
  if (parts.length <= MAX_CHILDREN) return parts;
  const size = Math.max(Math.ceil(parts.length / RANGES), MAX_CHILDREN / 2);
  return chunks(parts, size).flatMap((piece) => {
    const nodes = piece.flatMap(nodesOf);
    const title = `${nodes[0]?.op} … ${nodes.at(-1)?.op}`;
    return piece.length === 1 ? piece : [group('range', title, inRanges(piece))];
  });
}

function chunks<T>(items: T[], size: number): T[][] {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, index) =>
    items.slice(index * size, (index + 1) * size),
  );
}
