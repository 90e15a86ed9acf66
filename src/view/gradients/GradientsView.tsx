import { useMemo, useState } from 'preact/hooks';
import { indexAt } from '../../model/layers';
import type { TraceData } from '../../model/trace';
import { counted } from '../format';
import { Empty } from '../parts/Message';
import type { Axis, Mark } from './chart';
import { Figure } from './Figure';
import { Layers } from './Layers';
import { Objectives, SEVERITY_TONES } from './Objectives';
import { Plot } from './Plot';
import { reachSentence } from './readings';
import { useViewState } from './state';
import { Terms } from './Terms';

export function GradientsView({ trace }: { trace: TraceData }) {
  if (trace.history.steps.length > 0) return <Charts trace={trace} />;
  return (
    <Empty title="No step has finished">
      Loss and gradients are plotted from the first optimizer step or backward call that completes.
    </Empty>
  );
}

function Charts({ trace }: { trace: TraceData }) {
  const { history, findings, health } = trace;
  const { steps, reach, objectives } = history;
  const { pinned } = useViewState();
  const [hovered, setHovered] = useState<number | null>(null);
  const plotted = useMemo(() => {
    const all = [steps, ...objectives.map((each) => each.steps)].flat();
    return [...new Set(all)].sort((a, b) => a - b);
  }, [steps, objectives]);
  // A step that failed has no readings, and its finding must be on the axis all the same.
  const span = useMemo(
    () => [...plotted, ...findings.map(({ step }) => step)].sort((a, b) => a - b),
    [plotted, findings],
  );
  const marks = useMemo(
    () =>
      findings
        .map(({ step, severity }): Mark => ({ step, tone: SEVERITY_TONES[severity] }))
        .reverse(),
    [findings],
  );
  const reachLines = useMemo(() => [{ steps, readings: reach }], [steps, reach]);
  const pointed = hovered ?? pinned.value;
  const onPin = (step: number) => (pinned.value = step === plotted.at(-1) ? null : step);
  const axis: Axis = { span, marks, pointed, onPoint: setHovered, onPin };

  return (
    <div class="gv-page gv-gradients">
      <Objectives trace={trace} axis={axis} plotted={plotted} />
      {health.terms.length > 0 && <Terms terms={health.terms} />}
      {history.layers.length > 0 && <Layers trace={trace} axis={axis} />}
      {reach.some((back) => back > 0) ? (
        <Figure
          title="How far back gradients reach"
          readout={counted(reach[indexAt(steps, pointed)] ?? 0, 'step')}
        >
          <Plot {...axis} label="Reach by step" lines={reachLines} scale="count" height={72} />
          <p class="gv-muted gv-small">{reachSentence(history)}</p>
        </Figure>
      ) : (
        reach.length > 0 && <p class="gv-muted gv-small">{reachSentence(history)}</p>
      )}
    </div>
  );
}
