import { useMemo, useState } from 'preact/hooks';
import type { Graph } from '../../model/trace';
import { useHost } from '../host';
import { findNodes } from './findNodes';

/** Enter steps through the nodes whose name, operation or module matches, folded or not. */
export function Search({ graph }: { graph: Graph }) {
  const { selection } = useHost();
  const [query, setQuery] = useState('');
  const matches = useMemo(() => (query.trim() ? findNodes(graph, query) : null), [graph, query]);
  const at = matches?.findIndex(({ id }) => id === selection.node.value) ?? -1;

  const onKeyDown = ({ key, shiftKey }: KeyboardEvent) => {
    if (key !== 'Enter' || !matches?.length) return;
    const next = matches.at(shiftKey ? Math.max(at, 0) - 1 : (at + 1) % matches.length);
    selection.chooseNode(next?.id ?? null);
  };
  return (
    <div class="gv-search">
      <input
        type="search"
        aria-label="Find a node"
        placeholder="Find a node"
        title="Name, operation or module. Enter goes to the next match."
        value={query}
        onInput={(event) => setQuery(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <span class="gv-muted" aria-live="polite">
        {matches && (at >= 0 ? `${at + 1} of ${matches.length}` : `${matches.length} found`)}
      </span>
    </div>
  );
}
