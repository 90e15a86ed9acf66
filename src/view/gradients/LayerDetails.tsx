import { useMemo } from 'preact/hooks';
import { MEASURES, nodeOf, type Layer } from '../../model/layers';
import type { TraceData } from '../../model/trace';
import { counted, formatNumber } from '../format';
import { useHost } from '../host';
import { NodeLink } from '../parts/NodeLink';
import { PlaceLink, SourceLine } from '../parts/Source';
import type { Axis } from './chart';
import { Plot } from './Plot';
import { MEASURE_WORDS } from './readings';
import { useViewState } from './state';

export function LayerDetails(props: { layer: Layer; trace: TraceData; axis: Axis }) {
  const { layer, trace, axis } = props;
  const { name, series, parameters, activation, saturates } = layer;
  const state = useViewState();
  const measures = MEASURES.filter((each) => series[each].steps.length > 0);
  const measure = measures.find((each) => each === state.measure.value) ?? 'gradient_norm';
  const lines = useMemo(() => [series[measure]], [series, measure]);
  const place = trace.history.places[layer.place ?? -1];
  const terms = trace.health.terms.filter(({ layers }) => Object.hasOwn(layers, name));
  const meaning =
    measure === 'dead_share'
      ? `The share of units that ${activation} leaves ${saturates ? 'saturated' : 'off'} on every sample`
      : MEASURE_WORDS[measure].meaning;

  return (
    <section class="gv-layer" aria-label="Layer details">
      <p class="gv-links">
        <code class="gv-name">{name}</code>
        {parameters !== null && <span class="gv-muted">{counted(parameters, 'parameter')}</span>}
      </p>
      {place && <SourceLine place={place} />}
      <p class="gv-links">
        {place && <PlaceLink place={place} />}
        <GraphLink name={name} trace={trace} />
      </p>
      <div class="gv-segments" role="group" aria-label="Measure">
        {measures.map((each) => (
          <button
            type="button"
            aria-pressed={each === measure}
            onClick={() => (state.measure.value = each)}
          >
            {MEASURE_WORDS[each].name}
          </button>
        ))}
      </div>
      <Plot
        {...axis}
        label={`${name} by step`}
        lines={lines}
        scale={measure === 'dead_share' ? 'share' : 'log'}
        height={92}
      />
      <p class="gv-muted gv-small">
        {meaning}, in {counted(series[measure].steps.length, 'step')}.
      </p>
      {terms.map(({ name: term, step, layers }) => (
        <p class="gv-small">
          <code>{term}</code> gives it a gradient of {formatNumber(layers[name] ?? 0)} in step{' '}
          {step}
        </p>
      ))}
    </section>
  );
}

/** A finding's graph may stop short of the layer, and then that of an ordinary step is shown. */
function GraphLink({ name, trace }: { name: string; trace: TraceData }) {
  const graph = useHost().selection.graph.value;
  const near = useMemo(() => nodeOf(name, graph), [name, graph]);
  const node = useMemo(() => near ?? nodeOf(name, trace.graph), [near, name, trace.graph]);
  return node === undefined ? null : <NodeLink node={node} isOrdinary={near === undefined} />;
}
