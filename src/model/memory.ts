// A device's memory as a tree, of which one use or all can be shown.
import type { MemoryRow } from './trace';

export const USES = ['parameters', 'gradients', 'optimizer', 'saved', 'other'] as const;
export type Use = (typeof USES)[number];

export interface Part {
  key: number;
  row: MemoryRow;
  depth: number;
  path: string;
  children: Part[];
}

const MAX_ROWS = 2000;
const MAX_DEPTH = 32;
const ROWS_AT_FIRST = 18;

export function bytesOf(row: MemoryRow, only: Use | null): number {
  return only ? row[only] : USES.reduce((sum, use) => sum + row[use], 0);
}

/** The heaviest first at each level, without the parts that have nothing to show. */
export function treeOf(rows: readonly MemoryRow[], only: Use | null): Part[] {
  const roots: Part[] = [];
  const above: Part[] = [];
  const all = rows.slice(0, MAX_ROWS).map((row, key) => {
    above.length = Math.max(Math.min(row.depth, above.length, MAX_DEPTH), 0);
    const parent = above.at(-1);
    const joint =
      !parent?.path || row.name.startsWith('[') ? '' : row.name.startsWith('(') ? ' ' : '.';
    const path = `${parent?.path ?? ''}${joint}${row.name}`;
    const part: Part = { key, row, depth: above.length, path, children: [] };
    if (bytesOf(row, only) > 0) (parent?.children ?? roots).push(part);
    above.push(part);
    return part;
  });
  for (const parts of [roots, ...all.map(({ children }) => children)]) {
    parts.sort((a, b) => bytesOf(b.row, only) - bytesOf(a.row, only));
  }
  return roots;
}

/** The heaviest parts, for as long as their rows fit on a screen. */
export function openAtFirst(roots: Part[], only: Use | null): Set<number> {
  const open = new Set<number>();
  const closed = [...roots];
  for (let rows = roots.length; closed.length > 0;) {
    const next = closed.sort((a, b) => bytesOf(a.row, only) - bytesOf(b.row, only)).pop()!;
    if (open.size > 0 && rows + next.children.length > ROWS_AT_FIRST) continue;
    open.add(next.key);
    closed.push(...next.children);
    rows += next.children.length;
  }
  return open;
}

export function shownOf(parts: Part[], isOpen: (part: Part) => boolean): Part[] {
  return parts.flatMap((part) => [part, ...(isOpen(part) ? shownOf(part.children, isOpen) : [])]);
}
