import { useEffect, useRef, useState } from 'preact/hooks';
import type { FixControls } from '../../model/fixes';
import type { Finding, Fix } from '../../model/trace';
import { useHost } from '../host';
import { Prose } from '../parts/Prose';
import { Applied } from './Applied';
import { Diff } from './Diff';
import { Verification } from './Verification';

const SAFETY: Record<Fix['safety'], [string, string]> = {
  safe: ['safe', 'Training computes what the code was meant to compute'],
  'changes-gradients': ['changes gradients', 'This decides what the model learns from'],
  advice: ['advice', 'No edit can be made for you'],
};

const WAIT = 'Wait for the cell to end, or interrupt it';

/** The best fix starts open. Apply is never in sight without its diff. */
export function FixCard({ finding, fix }: { finding: Finding; fix: Fix }) {
  const { controlsFor } = useHost();
  const first = finding.fixes.indexOf(fix) === 0;
  const [opened, setOpened] = useState(first);
  const [safety, meaning] = SAFETY[fix.safety];
  const controls = fix.edits.length > 0 ? controlsFor?.(finding, fix) : undefined;
  const inUse =
    controls && [controls.applying, controls.verifying].some(({ value }) => value.state !== 'idle');
  return (
    <section class="gv-fix" aria-label={`Fix: ${fix.title.replaceAll('`', '')}`}>
      <p class="gv-fix-title">
        <b>{first ? 'fix' : 'or'}</b> <Prose text={fix.title} />{' '}
        <span class={`gv-tag gv-safety-${fix.safety}`} title={meaning}>
          {safety}
        </span>
      </p>
      {fix.effect && (
        <p class="gv-muted">
          <Prose text={fix.effect} />
        </p>
      )}
      {fix.edits.length > 0 &&
        (opened || inUse ? (
          <>
            <Diff edits={fix.edits} />
            {controls && <Controls controls={controls} />}
          </>
        ) : (
          <button type="button" class="gv-link gv-fix-more" onClick={() => setOpened(true)}>
            Show the change
          </button>
        ))}
    </section>
  );
}

function Controls({ controls }: { controls: FixControls }) {
  const { feed } = useHost();
  const applied = controls.applying.value.state === 'applied';
  const busy = ['asking', 'planned', 'running'].includes(controls.verifying.value.state);
  const isListed = controls.rerunning.value.state !== 'idle';
  const running = feed.trace.value?.status === 'running' && !feed.stalled.value;
  const root = useRef<HTMLDivElement>(null);
  const stage = `${controls.applying.value.state} ${controls.rerunning.value.state} ${controls.verifying.value.state}`;
  // Only where the user is working: the same fix may be on show in the notebook and the sidebar.
  useEffect(() => {
    if (root.current?.matches(':focus-within')) root.current.scrollIntoView({ block: 'nearest' });
  }, [stage]);
  // A button that is about to vanish or be disabled would drop the keyboard's focus.
  const keepFocus = ({ target }: Event) => {
    if (target instanceof HTMLElement && target.matches('.gv-button'))
      root.current?.focus({ preventScroll: true });
  };
  return (
    <div ref={root} class="gv-fix-controls" tabIndex={-1} onClickCapture={keepFocus}>
      <div class="gv-buttons">
        {!isListed && !applied && (
          <button
            type="button"
            class={busy ? 'gv-button' : 'gv-button gv-primary'}
            disabled={running}
            title={running ? WAIT : 'Shows what will run first'}
            onClick={controls.propose}
          >
            Apply and run…
          </button>
        )}
        <button type="button" class="gv-button" onClick={applied ? controls.undo : controls.apply}>
          {applied ? 'Undo' : 'Apply'}
        </button>
        <button
          type="button"
          class="gv-button"
          disabled={busy || running}
          title={running ? WAIT : 'Try this fix on a copy'}
          onClick={controls.ask}
        >
          Verify…
        </button>
      </div>
      <Applied controls={controls} />
      <Verification controls={controls} />
    </div>
  );
}
