import type { ComponentChildren } from 'preact';

/** `open` is undefined for a row with no children. */
export interface Level {
  depth: number;
  open?: boolean;
}

interface Props {
  rows: readonly Level[];
  at: number;
  /** Whether Tab stops here. */
  isStop: boolean;
  isChosen?: boolean;
  onFocus: () => void;
  /** Folds or unfolds it, or with no children chooses it. */
  onPress: () => void;
  children: ComponentChildren;
}

/** A row of a `treegrid`, with the keys that move among the `rows` and fold them. */
export function TreeRow({ rows, at, isStop, isChosen, onFocus, onPress, children }: Props) {
  const { depth = 0, open } = rows[at] ?? {};
  const onKeyDown = (event: KeyboardEvent) => {
    const { key } = event;
    const moves: Record<string, number> = {
      ArrowUp: at - 1,
      ArrowDown: at + 1,
      ArrowLeft: rows.findLastIndex((other, index) => index < at && other.depth < depth),
      ArrowRight: open ? at + 1 : at,
      PageUp: Math.max(at - 10, 0),
      PageDown: Math.min(at + 10, rows.length - 1),
      Home: 0,
      End: rows.length - 1,
    };
    const folds = open !== undefined && key === (open ? 'ArrowLeft' : 'ArrowRight');
    const presses = folds || key === 'Enter' || key === ' ';
    if (!(presses || key in moves) || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    const all = (event.currentTarget as Element).parentElement?.querySelectorAll('[aria-level]');
    if (presses) onPress();
    else (all?.[moves[key] ?? at] as HTMLElement | undefined)?.focus();
  };
  return (
    <div
      class="gv-tree-row"
      role="row"
      aria-level={depth + 1}
      aria-expanded={open}
      aria-selected={isChosen}
      tabIndex={isStop ? 0 : -1}
      style={{ '--gv-depth': depth }}
      onFocus={onFocus}
      onClick={onPress}
      onKeyDown={onKeyDown}
    >
      {children}
    </div>
  );
}
