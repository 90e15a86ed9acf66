import { adviceFor, splitSummary } from '../../model/health';
import type { Remark, TraceData } from '../../model/trace';
import { useHost } from '../host';
import { Prose } from '../parts/Prose';
import { Objective } from './Objective';

export function HealthSummary({ trace }: { trace: TraceData }) {
  const { feed, traceDeeply } = useHost();
  const { losses } = trace.health;
  const { sentences, rest } = splitSummary(trace.health);
  const advice = adviceFor(trace);
  const canGoDeeper =
    trace.cell_id !== null &&
    trace.status !== 'running' &&
    advice.some(({ topic }) => topic === 'deeper');
  if (losses.length + rest.length + advice.length === 0) return null;
  return (
    <section class="gv-health" aria-label="How training went">
      <h4>
        How training {trace.status === 'running' && !feed.stalled.value ? 'is going' : 'went'}
      </h4>
      <ul class="gv-objectives" aria-label="Objectives">
        {losses.map((loss, index) => (
          <Objective loss={loss} sentence={sentences[index]} />
        ))}
      </ul>
      <Topics remarks={rest} />
      {advice.length > 0 && (
        <div class="gv-advice" role="group" aria-label="Advice">
          <Topics remarks={advice} />
          {canGoDeeper && traceDeeply && (
            <button type="button" class="gv-button" onClick={traceDeeply}>
              Run the cell again with --deep
            </button>
          )}
        </div>
      )}
    </section>
  );
}

function Topics({ remarks }: { remarks: Remark[] }) {
  return (
    <dl class="gv-topics">
      {remarks.map(({ topic, text }) => (
        <div data-topic={topic}>
          <dt>{topic}</dt>
          <dd>
            <Prose text={text} />
          </dd>
        </div>
      ))}
    </dl>
  );
}
