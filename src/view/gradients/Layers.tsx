import { useMemo, useState } from 'preact/hooks';
import { layerNamedBy } from '../../model/layers';
import type { History } from '../../model/trace';
import { useHost } from '../host';
import type { Axis } from './chart';
import { Figure } from './Figure';
import { HeatMap } from './HeatMap';
import { Plot } from './Plot';
import { coverage, indexAt, measuredOnly, readingText, type Measure } from './readings';

const MEASURES: [Measure, string][] = [
  ['gradient_norm', 'Gradient norm'],
  ['update_ratio', 'Update ÷ weight'],
];

/** One measure of every layer, as lines and as a heat map. `pointed` is a step. */
export function Layers(props: {
  history: History;
  total: number;
  axis: Axis;
  pointed: number | null;
}) {
  const { axis, pointed } = props;
  const finding = useHost().selection.finding.value;
  const [measure, setMeasure] = useState<Measure>('gradient_norm');
  const [chosen, setChosen] = useState<string | null>(null);
  const history = useMemo(() => measuredOnly(props.history, measure), [props.history, measure]);
  const { steps, layers } = history;
  const lines = useMemo(() => layers.map((each) => each[measure]), [layers, measure]);
  const layer =
    layers.find(({ name }) => name === chosen) ?? layerNamedBy(finding, history) ?? layers[0];
  if (!layer) return null;
  const at = indexAt(steps, pointed);
  return (
    <section class="gv-figure" aria-label="Layers">
      <div class="gv-segments" role="group" aria-label="Measure">
        {MEASURES.map(([each, name]) => (
          <button type="button" aria-pressed={each === measure} onClick={() => setMeasure(each)}>
            {name}
          </button>
        ))}
      </div>
      <Figure
        title={<code>{layer.name}</code>}
        readout={`${readingText(layer[measure][at])} at step ${steps[at]}`}
      >
        <Plot
          {...axis}
          label={`${layer.name} by step`}
          steps={steps}
          main={layer[measure]}
          others={lines}
          scale="log"
        />
      </Figure>
      <HeatMap
        history={history}
        measure={measure}
        layer={layer.name}
        at={at}
        onLayer={setChosen}
        onPoint={axis.onPoint}
      />
      {history !== props.history && (
        <p class="gv-muted gv-small" role="note">
          {coverage(steps, props.total)}
        </p>
      )}
    </section>
  );
}
