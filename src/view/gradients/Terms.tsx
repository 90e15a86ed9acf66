import type { LossTerm } from '../../model/trace';
import { formatNumber } from '../format';
import { PlaceLink } from '../parts/Source';

/** The parts of a loss, which a deep trace measures in one step. */
export function Terms({ terms }: { terms: LossTerm[] }) {
  return (
    <table class="gv-table gv-terms" aria-label="Terms of the loss">
      <thead>
        <tr>
          <th scope="col">Term</th>
          <th scope="col">Step</th>
          <th scope="col">Value</th>
          <th scope="col" title="The norm of the gradient that it gives the layers">
            Gradient
          </th>
        </tr>
      </thead>
      <tbody>
        {terms.map(({ name, place, step, value, layers }) => {
          const norms = Object.values(layers);
          const total = norms.reduce((sum, norm) => Math.hypot(sum, norm), 0);
          return (
            <tr>
              <th scope="row">
                <code>{name}</code> <PlaceLink place={place} />
              </th>
              <td>{step}</td>
              <td>{formatNumber(value)}</td>
              <td>{norms.length > 0 ? formatNumber(total) : 'none'}</td>
            </tr>
          );
        })}
      </tbody>
    </table>
  );
}
