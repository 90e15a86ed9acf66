import { summaryOf } from '../../model/recording';
import type { Graph, Node, SavedTensor } from '../../model/trace';
import { counted, formatBytes, formatNumber, formatShape } from '../format';
import { useHost } from '../host';
import { breakable } from '../parts/breakable';
import { IconButton } from '../parts/Icon';
import { LibraryFrames, PlaceLink, SourceLine } from '../parts/Source';
import { isOverwritten, nodeTitle, placeOf, PROGRESS_WORDS } from './captions';
import { Values } from './Values';

const MAX_NEIGHBOURS = 12;

export function NodeDetails({ node, graph }: { node: Node; graph: Graph }) {
  const { selection, feed } = useHost();
  const place = placeOf(node, graph);
  const recording = feed.trace.value?.recording;
  const values = recording && summaryOf(recording, node, place);
  const { shape, dtype, device, gradient } = node;
  const norm =
    gradient && (gradient.norm === null ? 'NaN or Inf' : `norm ${formatNumber(gradient.norm)}`);
  const when = node.kind === 'input' ? 'first seen in' : 'in';
  const facts: [string, string | null][] = [
    ['Operation', node.step === null ? node.op : `${node.op}, ${when} step ${node.step}`],
    [
      'Folded',
      node.folded ? `${counted(node.repeats, 'node')}, whose details are not in this trace` : null,
    ],
    ['Module', node.module],
    ['Tensor', [shape && formatShape(shape), dtype, device].filter(Boolean).join(' · ')],
    ['State', PROGRESS_WORDS[node.progress]],
    ['Gradient', norm],
  ];
  const sources = graph.edges
    .filter(({ target }) => target === node.id)
    .map(({ source }) => source);
  const targets = graph.edges
    .filter(({ source }) => source === node.id)
    .map(({ target }) => target);
  const saved = node.saved.length > 0 && <SavedTable saved={node.saved} />;
  const conflicted = node.saved.some(isOverwritten);
  return (
    <section class="gv-details" aria-label="Node details">
      <header>
        <code class="gv-name">{breakable(nodeTitle(node, graph))}</code>
        {place && <PlaceLink place={place} />}
        <IconButton icon="close" label="Close details" onClick={() => selection.chooseNode(null)} />
      </header>
      {place && <SourceLine place={place} />}
      {conflicted && saved}
      <dl>
        {facts.map(([term, value]) => (
          <Fact term={term} value={value} />
        ))}
      </dl>
      {recording && values && <Values summary={values} step={recording.step} />}
      {!conflicted && saved}
      <dl>
        <Neighbours term="From" ids={new Set(sources)} graph={graph} />
        <Neighbours term="To" ids={new Set(targets)} graph={graph} />
        <Fact term="Backward" value={[...new Set(node.backward)].join(', ')} />
      </dl>
      {place && <LibraryFrames place={place} />}
    </section>
  );
}

function Fact({ term, value }: { term: string; value: string | null }) {
  if (!value) return null;
  return (
    <>
      <dt>{term}</dt>
      <dd>{value}</dd>
    </>
  );
}

function Neighbours({ term, ids, graph }: { term: string; ids: Set<number>; graph: Graph }) {
  const { selection } = useHost();
  const nodes = graph.nodes.filter(({ id }) => ids.has(id));
  if (nodes.length === 0) return null;
  return (
    <>
      <dt>{term}</dt>
      <dd class="gv-neighbours">
        {nodes.slice(0, MAX_NEIGHBOURS).map((node) => (
          <div key={node.id}>
            <button type="button" class="gv-link" onClick={() => selection.chooseNode(node.id)}>
              {nodeTitle(node, graph)}
            </button>
            {node.kind === 'operation' && nodeTitle(node, graph) !== node.op && (
              <span class="gv-muted"> {node.op}</span>
            )}
          </div>
        ))}
        {nodes.length > MAX_NEIGHBOURS && `and ${nodes.length - MAX_NEIGHBOURS} more`}
      </dd>
    </>
  );
}

function versionsOf(tensor: SavedTensor): string {
  const saved = tensor.saved_version === null ? '' : `v${tensor.saved_version}`;
  if (isOverwritten(tensor)) return `${saved} ≠ now v${tensor.current_version}`;
  return [saved, tensor.freed && 'freed'].filter(Boolean).join(', ');
}

function SavedTable({ saved }: { saved: readonly SavedTensor[] }) {
  const overwrittenFirst = saved.toSorted(
    (a, b) => Number(isOverwritten(b)) - Number(isOverwritten(a)),
  );
  return (
    <table class="gv-table">
      <thead>
        <tr>
          <th scope="col">Saved for backward</th>
          <th scope="col">Version</th>
          <th scope="col">Size</th>
        </tr>
      </thead>
      <tbody>
        {overwrittenFirst.map((tensor) => (
          <tr>
            <th scope="row" title={`PyTorch calls it ${tensor.slot}`}>
              <code>{tensor.name ?? tensor.slot}</code>{' '}
              <span class="gv-muted">{tensor.shape && formatShape(tensor.shape)}</span>
            </th>
            <td class={isOverwritten(tensor) ? 'gv-bad gv-nowrap' : 'gv-nowrap'}>
              {versionsOf(tensor)}
            </td>
            <td class="gv-nowrap">{tensor.bytes !== null && formatBytes(tensor.bytes)}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
