import type { Graph, Node } from '../../../model/trace';
import { isGroup, isLeaf, isModuleState, nodesOf, type Group, type Part } from './outline';
import { boxId, linksBetween, neighbours, type Box, type Region, type Scene } from './scene';

/** Groups open by themselves while the scene stays about this small. */
const COMFORTABLE_BOXES = 12;
/** One that holds most of the graph, as a transformer's body does, is worth more. */
const TOLERABLE_BOXES = 20;
const MAX_UNASKED_INPUTS = 6;

export interface Folding {
  /** What the user opened (true) or folded (false), by group key. */
  choices: ReadonlyMap<string, boolean>;
  /** Nodes to show unless the user has folded them away. */
  wanted: ReadonlySet<number>;
  parameters: boolean;
  maxBoxes: number;
}

/** The whole graph, folded as far as it takes to be readable. */
export function wholeScene(graph: Graph, outline: Part[], folding: Folding): Scene {
  const { open, limited } = chooseOpenGroups(outline, folding);
  const boxes: Box[] = [];
  const regions: Region[] = [];
  const place = (part: Part, region: string | null, within?: string) => {
    if (!isGroup(part)) {
      boxes.push({ id: boxId(part.id), nodes: [part], region, within });
    } else if (open.has(part)) {
      const title = part.count > 1 ? `${part.title} ×${part.count}` : part.title;
      regions.push({
        id: part.key,
        title,
        isStep: part.kind === 'step',
        parent: region,
        group: part,
      });
      const module = part.kind === 'module' ? part.title : within;
      for (const child of part.children) place(child, part.key, module);
    } else {
      boxes.push({ id: part.key, nodes: part.nodes, group: part, region });
    }
  };
  for (const part of outline) place(part, null);

  const leaves = leafBoxes(graph, boxes, folding);
  const room = Math.max(folding.maxBoxes - boxes.length, 1);
  const all = [...leaves.slice(0, room), ...boxes];
  return {
    boxes: all,
    regions,
    links: linksBetween(all, graph.edges),
    limited: limited || leaves.length > room,
  };
}

function chooseOpenGroups(outline: Part[], { choices, wanted, maxBoxes }: Folding) {
  const open = new Set<Group>();
  let size = outline.length;
  let limited = false;
  const openWhere = (accepts: (group: Group, grown: number) => boolean) => {
    const queue = outline.filter(isGroup);
    for (const group of queue) {
      const grown = size + group.children.length - 1;
      if (!open.has(group) && accepts(group, grown)) {
        if (grown > maxBoxes) {
          limited = true;
        } else {
          open.add(group);
          size = grown;
        }
      }
      if (open.has(group)) queue.push(...group.children.filter(isGroup));
    }
  };

  // The default ignores the user's choices, so that folding one group never opens another.
  const total = outline.flatMap(nodesOf).length;
  openWhere(({ kind, nodes }, grown) => {
    const most = nodes.length > 0.8 * total ? TOLERABLE_BOXES : COMFORTABLE_BOXES;
    return kind === 'step' || (kind !== 'repeat' && kind !== 'range' && grown <= most);
  });
  const byDefault = new Set(open);
  open.clear();
  size = outline.length;
  const holdsWanted = ({ nodes }: Group) => nodes.some(({ id }) => wanted.has(id));
  openWhere((group) => choices.get(group.key) !== false && holdsWanted(group));
  openWhere((group) => choices.get(group.key) ?? byDefault.has(group));
  return { open, limited };
}

/** Boxes for inputs and parameters, those asked for first. One operation's parameters share a box. */
function leafBoxes(graph: Graph, boxes: Box[], { wanted, parameters }: Folding): Box[] {
  const holder = new Map(boxes.flatMap((box) => box.nodes.map(({ id }) => [id, box] as const)));
  const consumers = neighbours(graph.edges, 'source');
  const asked: Box[] = [];
  const inputs: Box[] = [];
  const bundles = new Map<Box, Box>();
  for (const node of graph.nodes.filter(isLeaf)) {
    const users = [...new Set(consumers.get(node.id)?.flatMap((id) => holder.get(id) ?? []))];
    const box = { id: boxId(node.id), nodes: [node], region: sharedRegion(users) };
    const operation = users.find((user) => !user.group);
    if (wanted.has(node.id) || boxes.length === 0) {
      asked.push({ ...box, onTop: new Set(users.map(({ nodes }) => nodes[0]?.step)).size > 1 });
    } else if (node.kind === 'input') {
      const shown = isModuleState(node, graph)
        ? parameters && operation
        : parameters || (isVariable(node) && !users.every((user) => isInside(node, user, boxes)));
      if (users.length > 0 && shown) inputs.push(box);
    } else if (parameters && operation) {
      const bundle = bundles.get(operation);
      if (bundle) bundle.nodes.push(node);
      else bundles.set(operation, box);
    }
  }
  return [
    ...asked,
    ...inputs.slice(0, parameters ? undefined : MAX_UNASKED_INPUTS),
    ...bundles.values(),
  ];
}

/** Inputs such as `torch.zeros(2, 8)` add width and tell little. */
function isVariable({ name }: Node): boolean {
  return name !== null && !name.includes('(');
}

/** What a folded block makes for itself, such as an empty cache. The first box is given the data. */
function isInside({ module }: Node, user: Box, [first]: Box[]): boolean {
  const isFolded = user.group !== undefined && user !== first;
  return isFolded && module !== null && user.nodes.some((node) => node.module === module);
}

function sharedRegion(users: Box[]): string | null {
  const region = users[0]?.region ?? null;
  return users.every((user) => user.region === region) ? region : null;
}
