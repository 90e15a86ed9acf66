import { useState } from 'preact/hooks';
import type { FixControls, Outcome, Plan, Progress, Result } from '../../model/fixes';
import { counted } from '../format';
import type { IconName } from '../parts/Icon';
import { Prose } from '../parts/Prose';
import { Callout } from './Callout';
import { LossCurves } from './LossCurves';

const LABEL = 'Verify';
const LONGER_LIMITS = [600, 3600];

const OUTCOMES: Record<Outcome, [string, IconName]> = {
  resolved: ['Resolved', 'ok'],
  'still there': ['Still there', 'error'],
  'another finding': ['Another finding', 'error'],
  'trains worse': ['Trains worse', 'error'],
  'could not reproduce': ['Could not reproduce', 'warning'],
  'could not run': ['Could not run', 'warning'],
};

export function Verification({ controls }: { controls: FixControls }) {
  const status = controls.verifying.value;
  const cancel = (
    <button type="button" class="gv-button" onClick={controls.cancel}>
      Cancel
    </button>
  );
  switch (status.state) {
    case 'idle':
      return null;
    case 'asking':
      return (
        <Callout icon="running" label={LABEL} title="Waiting for the kernel">
          <div class="gv-buttons">{cancel}</div>
        </Callout>
      );
    case 'planned':
      return <Consent plan={status.plan} controls={controls} />;
    case 'running':
      return (
        <Callout icon="running" label={LABEL} title={stageOf(status.progress)}>
          <div class="gv-buttons">
            <span class="gv-progress">{positionOf(status.progress)}</span>
            {cancel}
          </div>
        </Callout>
      );
    case 'refused':
      return (
        <Callout icon="warning" label={LABEL} title="Could not run">
          <p>{status.reason}</p>
        </Callout>
      );
    case 'done':
      return <Verdict result={status.result} />;
  }
}

const stageOf = ({ fixed }: Progress) =>
  fixed ? 'Run 2 of 2: with the fix' : 'Run 1 of 2: without the fix';

function positionOf({ part, step }: Progress): string {
  if (part === null) return 'Starting Python';
  return step ? `In ${part}, step ${step}` : `In ${part}`;
}

const firstLine = (text: string) => text.split('\n').find((line) => /^\s*[^\s%#]/.test(line));

function Consent({ plan, controls }: { plan: Plan; controls: FixControls }) {
  const [timeout, setLimit] = useState(plan.timeout);
  const [skip, setSkip] = useState<number[]>([]);
  const toggle = (count: number) =>
    setSkip(skip.includes(count) ? skip.filter((each) => each !== count) : [...skip, count]);
  return (
    <Callout icon="warning" label={LABEL} title="Run your code again?">
      <p>These cells run in a scratch process, first without the fix and then with it.</p>
      <ol class="gv-choices gv-planned" aria-label="Cells to run">
        {plan.cells.map(({ count, text, required }) => (
          <li>
            <input
              type="checkbox"
              aria-label={`Cell ${count}`}
              checked={count === null || !skip.includes(count)}
              disabled={required || count === null}
              onChange={() => count !== null && toggle(count)}
            />
            <details>
              <summary>
                Cell {count} <code class="gv-muted">{firstLine(text)}</code>
              </summary>
              <code class="gv-source">{text}</code>
            </details>
          </li>
        ))}
      </ol>
      <p>{plan.warning}</p>
      <p class="gv-muted">
        Your kernel and notebook stay as they are. Each run ends after {counted(plan.steps, 'step')}
        , or after{' '}
        <select
          aria-label="Time limit"
          value={timeout}
          onChange={(event) => setLimit(Number(event.currentTarget.value))}
        >
          {[plan.timeout, ...LONGER_LIMITS].map((seconds) => (
            <option value={seconds}>{counted(seconds / 60, 'minute')}</option>
          ))}
        </select>
      </p>
      <div class="gv-buttons">
        <button
          type="button"
          class="gv-button gv-primary"
          onClick={() => controls.start(timeout, skip)}
        >
          Run and verify
        </button>
        <button type="button" class="gv-button" onClick={controls.cancel}>
          Cancel
        </button>
      </div>
    </Callout>
  );
}

function Verdict({ result }: { result: Result }) {
  const [title, icon] = OUTCOMES[result.outcome];
  return (
    <Callout icon={icon} label={LABEL} title={title}>
      <p>
        <Prose text={result.reason} />
      </p>
      {result.table.length > 0 && (
        <table class="gv-table">
          <thead>
            <tr>
              <td />
              <th scope="col">Without fix</th>
              <th scope="col">With fix</th>
            </tr>
          </thead>
          <tbody>
            {result.table.map(([topic, before, after]) => (
              <tr>
                <th scope="row">{topic}</th>
                <td>{before}</td>
                <td>{after}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      <LossCurves before={result.before} after={result.after} />
      {result.notes.map((note) => (
        <p class="gv-muted">
          <Prose text={note} />
        </p>
      ))}
    </Callout>
  );
}
