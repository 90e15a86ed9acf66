import { interpolateViridis } from 'd3-scale-chromatic';
import { useMemo } from 'preact/hooks';
import type { History } from '../../model/trace';
import { formatNumber } from '../format';
import {
  columnEdges,
  decades,
  readingText,
  SPECIAL_WORDS,
  specialOf,
  type Measure,
} from './readings';
import { Strip } from './Strip';

const RAMP = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(interpolateViridis).join()})`;

interface Props {
  history: History;
  measure: Measure;
  layer: string;
  /** The index of the step whose values are written out. */
  at: number;
  onLayer: (name: string) => void;
  onPoint: (step: number | null) => void;
}

export function HeatMap({ history, measure, layer, at, onLayer, onPoint }: Props) {
  const { steps, layers } = history;
  const range = useMemo(() => decades(layers.map((each) => each[measure])), [layers, measure]);
  const [low, high] = range ?? [0, 1];
  const edges = useMemo(() => columnEdges(steps), [steps]);
  const point = ({ currentTarget, clientX }: MouseEvent) => {
    const { left, width } = (currentTarget as HTMLElement).getBoundingClientRect();
    onPoint(steps[edges.findLastIndex((edge) => edge <= (clientX - left) / width)] ?? null);
  };
  return (
    <div class="gv-heat">
      <table aria-label="Layers by step">
        <thead>
          <tr>
            <th scope="col">Layer</th>
            <th scope="col">
              <span class="gv-heat-axis">
                <span>step {steps[0]}</span>
                <span>{steps.length > 1 && steps.at(-1)}</span>
              </span>
            </th>
            <th scope="col">at {steps[at]}</th>
          </tr>
        </thead>
        <tbody>
          {layers.map(({ name, [measure]: readings }) => (
            <tr key={name} onClick={() => onLayer(name)}>
              <th scope="row">
                <button type="button" aria-pressed={name === layer} title={name}>
                  <bdi>{name}</bdi>
                </button>
              </th>
              <td onPointerMove={point} onPointerLeave={() => onPoint(null)}>
                <Strip readings={readings} edges={edges} low={low} high={high} />
              </td>
              <td class={specialOf(readings[at]) === 'nonfinite' ? 'gv-bad' : undefined}>
                {readingText(readings[at])}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      <ul class="gv-key" aria-label="Key">
        {range && (
          <li>
            {formatNumber(10 ** low)}
            <span class="gv-swatch gv-ramp" style={{ background: RAMP }} />
            {formatNumber(10 ** high)}
          </li>
        )}
        {Object.entries(SPECIAL_WORDS).map(([kind, word]) => (
          <li>
            <span class={`gv-swatch gv-cell-${kind}`} />
            {word}
          </li>
        ))}
      </ul>
    </div>
  );
}
