// Finds a graph node's tensor among those that a deep trace has summed up.
import type { Node, Place, RecordingSummary, TensorSummary } from './trace';

function isSamePlace(one: Place | null, other: Place): boolean {
  const keys = ['file', 'cell', 'line', 'column', 'end_column'] as const;
  return one !== null && keys.every((key) => one[key] === other[key]);
}

/** Undefined unless exactly one fits: a layer's calls share their line, and may share their shape. */
export function summaryOf(
  { tensors }: RecordingSummary,
  node: Node,
  place: Place | null | undefined,
): TensorSummary | undefined {
  const fits = (each: TensorSummary) =>
    node.kind === 'parameter'
      ? each.op === null && each.key === node.name
      : !!place &&
        each.op === node.op &&
        each.module === node.module &&
        isSamePlace(each.place, place);
  const found = tensors.filter(fits);
  return found.length === 1 ? found[0] : undefined;
}
