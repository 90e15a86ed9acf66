import type { ComponentChildren } from 'preact';
import { useMemo, useState } from 'preact/hooks';
import type { Finding, History, TraceData } from '../../model/trace';
import { counted } from '../format';
import { useHost } from '../host';
import { Empty } from '../parts/Message';
import { HeatMap } from './HeatMap';
import { Plot } from './Plot';
import { lossScale, reachSentence, readingText, type Measure } from './readings';

const MEASURES: [Measure, string][] = [
  ['gradient_norm', 'Gradient norm'],
  ['update_ratio', 'Update ÷ weight'],
];

export function GradientsView({ trace }: { trace: TraceData }) {
  if (trace.history.steps.length > 0) return <Charts history={trace.history} />;
  return (
    <Empty title="No step has finished">
      Loss and gradients are plotted from the first optimizer step or backward call that completes.
    </Empty>
  );
}

function layerNamedBy(finding: Finding | null, { layers }: History) {
  return layers.find(({ name }) =>
    finding?.names.some((each) => each === name || each.startsWith(`${name}.`)),
  );
}

function Charts({ history }: { history: History }) {
  const { steps, loss, reach, layers, stride, omitted_layers: omitted } = history;
  const finding = useHost().selection.finding.value;
  const [measure, setMeasure] = useState<Measure>('gradient_norm');
  const [chosen, setChosen] = useState<string | null>(null);
  const [pointed, setPointed] = useState<number | null>(null);
  // A step that failed has a loss but no gradients.
  const measured = steps.findLastIndex((_, index) =>
    layers.some((each) => each[measure][index] != null),
  );
  const at = Math.min(pointed ?? (measured < 0 ? Infinity : measured), steps.length - 1);
  const layer =
    layers.find(({ name }) => name === chosen) ?? layerNamedBy(finding, history) ?? layers[0];
  const lines = useMemo(() => layers.map((each) => each[measure]), [layers, measure]);
  const shared = { steps, marked: finding?.step, onPoint: setPointed };
  const readout = (text: string) => `${text} at step ${steps[at]}`;
  return (
    <div class="gv-page">
      <Figure title="Loss" readout={readout(readingText(loss[at]))}>
        <Plot {...shared} label="Loss by step" main={loss} scale={lossScale(loss)} />
        <LossKey loss={loss} step={finding?.step} />
      </Figure>
      {layer && (
        <section class="gv-figure" aria-label="Layers">
          <div class="gv-segments" role="group" aria-label="Measure">
            {MEASURES.map(([each, name]) => (
              <button
                type="button"
                aria-pressed={each === measure}
                onClick={() => setMeasure(each)}
              >
                {name}
              </button>
            ))}
          </div>
          <Figure
            title={<code>{layer.name}</code>}
            readout={readout(readingText(layer[measure][at]))}
          >
            <Plot
              {...shared}
              label={`${layer.name} by step`}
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
            onPoint={setPointed}
          />
        </section>
      )}
      {reach.length > 0 && (
        <Figure
          title="How far back gradients reach"
          readout={counted(reach.at(pointed ?? -1) ?? 0, 'step')}
        >
          {reach.some((back) => back > 0) && (
            <Plot {...shared} label="Reach by step" main={reach} scale="count" />
          )}
          <p class="gv-muted">{reachSentence(reach)}</p>
        </Figure>
      )}
      {(stride > 1 || omitted > 0) && (
        <p class="gv-muted">
          {stride > 1 && `One step in ${stride} is shown. `}
          {omitted > 0 && `${counted(omitted, 'more layer')} did not fit in the trace.`}
        </p>
      )}
    </div>
  );
}

function LossKey({ loss, step }: { loss: History['loss']; step: number | undefined }) {
  const bad = loss.filter((reading) => reading === 'nonfinite').length;
  if (bad === 0 && step === undefined) return null;
  return (
    <ul class="gv-key">
      {step !== undefined && (
        <li>
          <span class="gv-key-step" />
          finding, from step {step}
        </li>
      )}
      {bad > 0 && (
        <li>
          <span class="gv-bad">✕</span>
          NaN/Inf{bad === loss.length && ' throughout'}
        </li>
      )}
    </ul>
  );
}

function Figure(props: { title: ComponentChildren; readout: string; children: ComponentChildren }) {
  return (
    <figure class="gv-figure">
      <figcaption>
        <b>{props.title}</b> <span class="gv-muted gv-nowrap">{props.readout}</span>
      </figcaption>
      {props.children}
    </figure>
  );
}
