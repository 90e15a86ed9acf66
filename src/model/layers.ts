import type { Finding, History } from './trace';

/** The first plotted layer that holds one of the finding's parameters, or lies in one of its modules. */
export function layerNamedBy(finding: Finding | null, { layers }: History) {
  return layers.find(({ name }) =>
    finding?.names.some((each) => `${each}.`.startsWith(`${name}.`) || name.startsWith(`${each}.`)),
  );
}
