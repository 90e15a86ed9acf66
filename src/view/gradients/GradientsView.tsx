import { useState } from 'preact/hooks';
import type { History, TraceData } from '../../model/trace';
import { counted } from '../format';
import { useHost } from '../host';
import { Empty } from '../parts/Message';
import type { Axis } from './chart';
import { Figure } from './Figure';
import { Layers } from './Layers';
import { Plot } from './Plot';
import { coverage, gapBefore, indexAt, lossScale, reachSentence, readingText } from './readings';

export function GradientsView({ trace }: { trace: TraceData }) {
  if (trace.history.steps.length > 0) return <Charts history={trace.history} total={trace.steps} />;
  return (
    <Empty title="No step has finished">
      Loss and gradients are plotted from the first optimizer step or backward call that completes.
    </Empty>
  );
}

function Charts({ history, total }: { history: History; total: number }) {
  const { steps, loss, reach, omitted_layers: omitted } = history;
  const finding = useHost().selection.finding.value;
  const [pointed, setPointed] = useState<number | null>(null);
  const at = indexAt(steps, pointed);
  const sampled = coverage(steps, total);
  const axis: Axis = { span: steps, marked: finding?.step, onPoint: setPointed };
  return (
    <div class="gv-page">
      <Figure title="Loss" readout={`${readingText(loss[at])} at step ${steps[at]}`}>
        <Plot {...axis} label="Loss by step" steps={steps} main={loss} scale={lossScale(loss)} />
        <LossKey loss={loss} step={finding?.step} />
        {sampled && (
          <p class="gv-muted gv-small" role="note">
            {sampled} {gapBefore(steps, finding?.step)}
          </p>
        )}
      </Figure>
      <Layers history={history} total={total} axis={axis} pointed={pointed} />
      {reach.length > 0 && (
        <Figure title="How far back gradients reach" readout={counted(reach[at] ?? 0, 'step')}>
          {reach.some((back) => back > 0) && (
            <Plot {...axis} label="Reach by step" steps={steps} main={reach} scale="count" />
          )}
          <p class="gv-muted">{reachSentence(reach)}</p>
        </Figure>
      )}
      {omitted > 0 && (
        <p class="gv-muted">{counted(omitted, 'more layer')} did not fit in the trace.</p>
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
