import { batch } from '@preact/signals';
import type { Place } from '../../model/trace';
import { useHost } from '../host';
import { Layer } from './Layer';
import { PlaceLink } from './Source';

/** Leads to a node of the graph that is shown, or with `isOrdinary` to one of an ordinary step. */
export function NodeLink({ node, isOrdinary }: { node: number | null; isOrdinary?: boolean }) {
  const { selection, view } = useHost();
  if (!isOrdinary && !selection.graph.value?.nodes.some(({ id }) => id === node)) return null;
  const show = () =>
    batch(() => {
      if (isOrdinary) selection.chooseFinding(null);
      selection.chooseNode(node);
      view.value = 'graph';
    });
  return (
    <button type="button" class="gv-link gv-place" onClick={show}>
      Show in graph
    </button>
  );
}

/** Leads from a piece of evidence to its line and its node. */
export function EvidenceLinks({ place, node }: { place: Place; node: number | null }) {
  return (
    <div class="gv-links">
      <PlaceLink place={place} />
      <Layer place={place} />
      <NodeLink node={node} />
    </div>
  );
}
