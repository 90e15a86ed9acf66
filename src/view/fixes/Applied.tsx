import { useState } from 'preact/hooks';
import { holderName } from '../../model/edits';
import type { FixControls, Step } from '../../model/fixes';
import { useHost } from '../host';
import { Prose } from '../parts/Prose';
import { Callout } from './Callout';

const LIST = new Intl.ListFormat('en-GB');

export function Applied({ controls }: { controls: FixControls }) {
  const status = controls.applying.value;
  switch (status.state) {
    case 'idle':
      return null;
    case 'refused':
      return (
        <Callout icon="warning" label="Apply" title="Not applied">
          <p>
            <Prose text={status.reason} />
          </p>
          <WhatToRun controls={controls} />
        </Callout>
      );
    case 'proposed':
      return (
        <Callout icon="note" label="Apply" title="Apply the fix, and run this again?">
          <WhatToRun controls={controls} />
        </Callout>
      );
    case 'applied': {
      const title = `Applied to ${LIST.format(status.edited.map(holderName))}`;
      return (
        <Callout icon="ok" label="Apply" title={title}>
          <WhatToRun controls={controls} />
          {status.problem && (
            <p class="gv-bad" role="alert">
              {status.problem}
            </p>
          )}
        </Callout>
      );
    }
  }
}

function WhatToRun({ controls }: { controls: FixControls }) {
  const status = controls.rerunning.value;
  switch (status.state) {
    case 'idle':
      return null;
    case 'asking':
      return <p class="gv-muted">Asking the kernel what has to run again…</p>;
    case 'unknown':
      return <p>This kernel did not make the trace. Restart it, and run the cells from the top.</p>;
    case 'planned':
      return <Steps steps={status.steps} restart={status.restart} controls={controls} />;
    case 'running':
      return <p class="gv-muted">Running: {status.name}</p>;
    case 'stopped':
      return <p class="gv-bad">{status.name} failed, so nothing after it was run.</p>;
    case 'done':
      return <p>The kernel has the fix now.</p>;
  }
}

interface Props {
  steps: Step[];
  restart: string | null;
  controls: FixControls;
}

function Steps({ steps, restart, controls }: Props) {
  const { goTo } = useHost();
  const [chosen, setChosen] = useState(steps.map(({ optional }) => !optional));
  const isProposed = controls.applying.value.state === 'proposed';
  const action = [isProposed && 'apply', restart !== null && 'restart', 'run'].filter(Boolean);
  const label = LIST.format(action as string[]).replace(/^./, (first) => first.toUpperCase());
  return (
    <>
      {restart === null ? (
        !isProposed && <p>For the kernel to have it, run this again:</p>
      ) : (
        <p>
          <Prose text={restart} /> The kernel has to restart first, and will lose its variables.
        </p>
      )}
      <ol class="gv-choices" aria-label="To run again">
        {steps.map(({ name, why, place }, index) => (
          <li>
            <input
              type="checkbox"
              aria-label={name}
              checked={chosen[index]}
              onChange={() => setChosen(chosen.with(index, !chosen[index]))}
            />
            <span>
              {place ? (
                <button type="button" class="gv-link" onClick={() => goTo?.(place)}>
                  {name}
                </button>
              ) : (
                name
              )}{' '}
              <span class="gv-muted">
                <Prose text={why} />
              </span>
            </span>
          </li>
        ))}
      </ol>
      <div class="gv-buttons">
        <button
          type="button"
          class="gv-button gv-primary"
          onClick={() => controls.run(steps.filter((_, index) => chosen[index]))}
        >
          {label}
        </button>
        {isProposed && (
          <button type="button" class="gv-button" onClick={controls.undo}>
            Cancel
          </button>
        )}
      </div>
    </>
  );
}
