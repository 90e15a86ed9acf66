// A scene is the part of a graph that is drawn: boxes, the links between them, and regions.
import type { Edge, Node } from '../../../model/trace';
import type { Group } from './outline';

/** One node, a folded group, several like calls, or several parameters. */
export interface Box {
  id: string;
  nodes: Node[];
  group?: Group;
  region: string | null;
  /** The module whose region is around it, and which its caption need not name. */
  within?: string;
  /** Drawn above everything else, where it needs no column of its own. */
  onTop?: boolean;
}

export interface Region {
  id: string;
  title: string;
  isStep: boolean;
  parent: string | null;
  /** Present where the region can be folded. */
  group?: Group;
}

export interface Link {
  source: string;
  target: string;
  shape: number[] | null;
  carriers: string[];
  detached: boolean;
  /** The nodes that this link passes through without showing them. */
  skipped: number[];
}

export interface Scene {
  boxes: Box[];
  regions: Region[];
  links: Link[];
  /** True where something stays folded because the scene is at its size limit. */
  limited: boolean;
}

export const boxId = (node: number) => `node:${node}`;

/** One link for each pair of boxes that edges join. */
export function linksBetween(boxes: readonly Box[], edges: readonly Edge[]): Link[] {
  const holder = new Map(boxes.flatMap((box) => box.nodes.map(({ id }) => [id, box] as const)));
  const links = new Map<string, Link>();
  for (const { shape, carrier, detached, ...ends } of edges) {
    const [source, target] = [holder.get(ends.source), holder.get(ends.target)];
    if (!source || !target || (source === target && ends.source !== ends.target)) continue;
    if (source === target && source.group) continue;
    const key = `${source.id} ${target.id}`;
    const link = links.get(key) ?? {
      source: source.id,
      target: target.id,
      shape: source.nodes.length > 1 && source.nodes[0]?.kind === 'parameter' ? null : shape,
      carriers: [],
      detached,
      skipped: [],
    };
    links.set(key, link);
    link.detached &&= detached;
    if (carrier !== null && !link.carriers.includes(carrier)) link.carriers.push(carrier);
  }
  return [...links.values()];
}

export function neighbours(
  edges: readonly Edge[],
  from: 'source' | 'target',
): Map<number, number[]> {
  const to = from === 'source' ? 'target' : 'source';
  const result = new Map<number, number[]>();
  for (const edge of edges) {
    const list = result.get(edge[from]) ?? [];
    result.set(edge[from], list);
    list.push(edge[to]);
  }
  return result;
}
