// The words on boxes and links.
import { spanOf } from '../../model/places';
import type { Finding, Graph, Node, Place, SavedTensor } from '../../model/trace';
import { counted, formatShape, shorten, truncate } from '../format';
import { isLeaf, isModuleState } from './scene/outline';
import type { Box, Link } from './scene/scene';

const LONGEST_NAME = 24;

export interface Line {
  text: string;
  style: 'title' | 'detail' | 'alarm' | 'quote' | 'flag' | 'carrier' | 'region';
}

export const PROGRESS_WORDS: Record<Node['progress'], string> = {
  failed: 'backward failed here',
  freed: 'freed by an earlier backward',
  ran: 'backward ran here',
  pending: 'backward has not come here',
  'no-gradient': 'needs no gradient',
};

export function isOverwritten({
  saved_version: saved,
  current_version: now,
}: SavedTensor): boolean {
  return saved !== null && now !== null && saved !== now;
}

export function placeOf({ place }: Node, graph: Graph): Place | undefined {
  return place === null ? undefined : graph.places[place];
}

/** What the user wrote: a variable, else the layer that they called, else the operation. */
export function nodeTitle(node: Node, graph: Graph, within?: string): string {
  return node.name ?? layerOf(node, graph, within) ?? node.op;
}

function layerOf(node: Node, graph: Graph, within?: string): string | null {
  const inOwnCode = placeOf(node, graph)?.library.length === 0;
  return node.kind === 'operation' && !inOwnCode && node.module !== within ? node.module : null;
}

/** A folded box shows the most telling state among its nodes. */
export function progressOf({ nodes }: Box): Node['progress'] {
  const order = ['failed', 'freed', 'ran', 'pending'] as const;
  return order.find((state) => nodes.some(({ progress }) => progress === state)) ?? 'no-gradient';
}

function fitted(name: string): string {
  const isPath = name.includes('.') && !/[\s(:]/.test(name);
  return (isPath ? shorten : truncate)(name, LONGEST_NAME);
}

function heading(box: Box, graph: Graph): [title: string, detail: string] {
  const { group, nodes, within } = box;
  const [node] = nodes;
  const calls = nodes.reduce((sum, { repeats }) => sum + repeats, 0);
  if (group || !node) {
    const times = group && group.count > 1 ? ` ×${group.count.toLocaleString('en')}` : '';
    return [fitted(group?.title ?? '') + times, `▸ ${counted(calls, 'operation')}`];
  }
  const title = nodeTitle(node, graph, within);
  if (node.folded) {
    const noun = isLeaf(node)
      ? node.kind
      : node.kind === 'untraced'
        ? 'untraced node'
        : 'operation';
    return [fitted(title), counted(calls, noun)];
  }
  const line = placeOf(node, graph)?.line;
  // In a model's region, a result's name must not hide which of its layers gave it.
  const layer = within !== undefined && node.name !== null && layerOf(node, graph, within);
  const op = title !== node.op && truncate(node.op, LONGEST_NAME);
  const details = {
    parameter: [
      nodes.length > 1
        ? `and ${counted(nodes.length - 1, 'more parameter')}`
        : title !== 'parameter' && 'parameter',
    ],
    input: [isModuleState(node, graph) ? 'module state' : title !== 'input' && 'input'],
    untraced: [line ? `line ${line}` : 'not traced'],
    cut: [op, line && `line ${line}`],
    operation: [
      layer && fitted(layer.slice(layer.lastIndexOf('.') + 1)),
      op,
      line && `line ${line}`,
    ],
  }[node.kind];
  const times = calls > 1 && node.kind !== 'parameter' ? ` ×${calls.toLocaleString('en')}` : '';
  return [fitted(title) + times, details.filter(Boolean).join(' · ')];
}

function hasBadGradient({ id, gradient }: Node, finding: Finding | null): boolean {
  const onPath = finding?.path.some(
    ({ node, phase, state }) =>
      node === id && phase === 'backward' && (state === 'born' || state === 'passed-on'),
  );
  return gradient?.norm === null || onPath === true;
}

function alarms(box: Box, finding: Finding | null): string[] {
  const overwritten = box.nodes.flatMap(({ saved }) => saved).find(isOverwritten);
  const progress = progressOf(box);
  return [
    overwritten && `saved v${overwritten.saved_version}, now v${overwritten.current_version}`,
    box.nodes.some(({ nonfinite }) => nonfinite)
      ? 'NaN or Inf'
      : box.nodes.some((node) => hasBadGradient(node, finding)) && 'NaN or Inf gradient',
    progress === 'failed' && '✕ backward failed',
  ].filter((text) => typeof text === 'string');
}

function holdsCulprit({ nodes }: Box, finding: Finding | null): boolean {
  return nodes.some(({ id }) => id === finding?.culprit_node);
}

/** The flag on the culprit's box, and the code to blame unless the box's title is that code. */
function blame(box: Box, title: string, finding: Finding | null): Line[] {
  if (!finding || !holdsCulprit(box, finding)) return [];
  const { from, to } = spanOf(finding.culprit);
  const code = finding.culprit.source.slice(from, to);
  const quoted = code === title ? '' : truncate(code, LONGEST_NAME);
  return [
    { text: quoted, style: 'quote' },
    { text: 'cause', style: 'flag' },
  ];
}

export function boxCaption(box: Box, graph: Graph, finding: Finding | null): Line[] {
  const [title, detail] = heading(box, graph);
  const freed = progressOf(box) === 'freed' ? 'freed' : '';
  const isCut = !box.group && box.nodes.some(({ kind }) => kind === 'cut');
  const lines: Line[] = [
    { text: title, style: 'title' },
    { text: [detail, freed].filter(Boolean).join(' · '), style: 'detail' },
    // Healthy code cuts graphs on purpose.
    { text: isCut ? '✂ gradient stops' : '', style: finding ? 'alarm' : 'detail' },
    ...alarms(box, finding).map((text): Line => ({ text, style: 'alarm' })),
    ...blame(box, title, finding),
  ];
  return lines.filter(({ text }) => text !== '');
}

export function linkCaption({ carriers, shape, skipped }: Link): Line[] {
  if (skipped.length > 0)
    return [{ text: `+${skipped.length.toLocaleString('en')} more`, style: 'detail' }];
  return [
    ...carriers.map((name): Line => ({ text: fitted(name), style: 'carrier' })),
    ...(shape ? [{ text: formatShape(shape), style: 'detail' } as const] : []),
  ];
}
