import { useState } from 'preact/hooks';
import { readingAt, sortedBy, type Layer, type Reading } from '../../model/layers';
import { formatNumber } from '../format';
import { decades, isPositive, readingText } from './readings';

/** Fewer are all in sight in the table. */
const LEAST_BARS = 8;

interface Props {
  layers: Layer[];
  step: number | null;
  chosen: string | null | undefined;
  onChoose: (layer: Layer) => void;
}

/** Every layer's gradient in one step, as bars from the first layer to the last, and the extremes. */
export function Profile({ layers, step, chosen, onChoose }: Props) {
  const [hovered, setHovered] = useState<Layer | undefined>();
  const gradient = (layer: Layer) => readingAt(layer.series.gradient_norm, step);
  const having = (test: (reading: Reading | undefined) => boolean) =>
    layers.filter((layer) => test(gradient(layer)));
  const finite = having((reading) => typeof reading === 'number');
  const rising = sortedBy(finite, 'gradient_norm', step, 1);
  const zero = finite.filter((layer) => gradient(layer) === 0);
  const smallest = zero.length > 0 ? zero : rising.slice(0, 1);
  const extremes: [string, Layer[]][] = [
    ['Not finite', having((reading) => reading === 'nonfinite')],
    ['Smallest gradient', finite.length > 1 ? smallest : []],
    ['Largest', finite.length > Math.max(zero.length, 1) ? rising.slice(-1) : []],
    ['No gradient', having((reading) => reading === null)],
  ];

  const readings = layers.map(gradient);
  const [low, high] = decades([readings]) ?? [-1, 0];
  // The smallest bar keeps some height, and what has no size is a pale bar of the full height.
  const top = (reading: Reading | undefined) =>
    isPositive(reading) ? (0.92 * (high - Math.log10(reading))) / (high - low) : 0;
  const bars = (test: (reading: Reading | undefined, layer: Layer) => boolean, y = top) =>
    layers
      .map((layer, at) => (test(readings[at], layer) ? `M${at + 0.5} 1V${y(readings[at])}` : ''))
      .join('');
  const under = ({ currentTarget, clientX }: MouseEvent) => {
    const { left, width } = (currentTarget as Element).getBoundingClientRect();
    return layers[Math.floor(((clientX - left) / width) * layers.length)];
  };
  const least = smallest[0] && isPositive(gradient(smallest[0])) ? smallest[0] : undefined;

  return (
    <>
      {layers.length >= LEAST_BARS && (
        <div class="gv-profile">
          <div aria-hidden="true">
            <span>{formatNumber(10 ** high)}</span>
            <span>{formatNumber(10 ** low)}</span>
          </div>
          <svg
            role="img"
            aria-label="Gradient by layer"
            viewBox={`0 0 ${layers.length} 1`}
            preserveAspectRatio="none"
            stroke-width={layers.length > 120 ? 1 : 0.75}
            onPointerMove={(event) => setHovered(under(event))}
            onPointerLeave={() => setHovered(undefined)}
            onClick={(event) => [under(event)].forEach((layer) => layer && onChoose(layer))}
          >
            <path class="gv-bars" d={bars(isPositive)} />
            <path class="gv-bars-zero" d={bars((reading) => reading === 0)} />
            <path class="gv-bars-bad" d={bars((reading) => reading === 'nonfinite')} />
            <path
              class="gv-bars-least"
              d={bars(
                (_, layer) => layer === least,
                () => 0,
              )}
            />
            <path
              class="gv-bars-chosen"
              d={bars((_, { name }) => name === (hovered?.name ?? chosen))}
            />
          </svg>
          <p aria-hidden="true">
            {hovered ? (
              <span>
                {hovered.name}: {readingText(gradient(hovered))}
              </span>
            ) : (
              <>
                <span>first</span>
                <span>gradient by layer</span>
                <span>last</span>
              </>
            )}
          </p>
        </div>
      )}
      <ul class="gv-extremes" aria-label="Extremes">
        {extremes.map(([title, [first, ...others]]) => {
          if (!first) return null;
          const reading = gradient(first);
          return (
            <li>
              <span class={reading === 'nonfinite' ? 'gv-bad' : 'gv-muted'}>{title}</span>{' '}
              {typeof reading === 'number' && <b>{readingText(reading)}</b>}{' '}
              <span>
                <button type="button" class="gv-link" onClick={() => onChoose(first)}>
                  <code>{first.name}</code>
                </button>
                {others.length > 0 && <span class="gv-muted"> and {others.length} more</span>}
              </span>
            </li>
          );
        })}
      </ul>
    </>
  );
}
