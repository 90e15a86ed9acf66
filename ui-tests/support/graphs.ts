import type { Edge, Graph, Node } from '../../src/model/trace';

export function node(id: number, fields: Partial<Node> = {}): Node {
  return {
    id,
    kind: 'operation',
    op: `op${id}`,
    progress: 'ran',
    name: null,
    place: null,
    module: null,
    step: 0,
    shape: null,
    dtype: null,
    device: null,
    backward: [],
    saved: [],
    gradient: null,
    nonfinite: false,
    repeats: 1,
    folded: false,
    ...fields,
  };
}

export function edge(source: number, target: number, fields: Partial<Edge> = {}): Edge {
  return { source, target, shape: null, carrier: null, detached: false, ...fields };
}

/** A graph in which each operation feeds the next. */
export function chain(operations: Partial<Node>[]): Graph {
  return {
    nodes: operations.map((fields, id) => node(id, fields)),
    edges: operations.slice(1).map((_, id) => edge(id, id + 1)),
    places: [],
    root: operations.length - 1,
    omitted: 0,
  };
}

export function times<T>(count: number, make: (index: number) => T[]): T[] {
  return Array.from({ length: count }, (_, index) => make(index)).flat();
}
