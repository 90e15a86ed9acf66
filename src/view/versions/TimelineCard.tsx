import type { Timeline, VersionEvent } from '../../model/trace';
import { formatShape } from '../format';
import { useHost } from '../host';
import { breakable } from '../parts/breakable';
import { EvidenceLinks } from '../parts/NodeLink';
import { SourceLine } from '../parts/Source';

/** The version that the tensor really had when event `index` happened. */
function versionAt(events: readonly VersionEvent[], index: number): number | null {
  return events.slice(0, index + 1).findLast(({ action }) => action !== 'needed')?.version ?? null;
}

/** Harmless writes from one line are one stop, or a loop would push the conflict out of sight. */
function repeats(one: VersionEvent, other: VersionEvent | undefined): boolean {
  const key = ({ place: { file, cell, line }, through }: VersionEvent) =>
    [file, cell, line, through].join();
  const harmless = ({ action, conflict }: VersionEvent) => action === 'written' && !conflict;
  return other !== undefined && harmless(one) && harmless(other) && key(one) === key(other);
}

const versionText = (version: number | null) => (version === null ? 'v?' : `v${version}`);

export function TimelineCard({ timeline, open }: { timeline: Timeline; open: boolean }) {
  const { name, shape, events } = timeline;
  const clash = events.findIndex(({ action, conflict }) => conflict && action === 'needed');
  const conflicted = events.some(({ conflict }) => conflict);
  const now = versionAt(events, clash < 0 ? events.length : clash);
  const views = [...new Set(events.flatMap(({ through }) => through ?? []))];
  const firstBadWrite = events.findIndex(
    ({ action, conflict }) => conflict && action === 'written',
  );
  return (
    <details class="gv-timeline" open={open}>
      <summary>
        <span>
          <code class="gv-name">{breakable(name)}</code>{' '}
          {shape && <span class="gv-muted gv-nowrap">{formatShape(shape)}</span>}
        </span>
        <span class={conflicted ? 'gv-tag gv-tag-culprit' : 'gv-tag'}>
          {clash >= 0
            ? `saved ${versionText(events[clash]?.version ?? null)} ≠ now ${versionText(now)}`
            : `${conflicted ? 'conflict, now ' : ''}${versionText(now)}`}
        </span>
      </summary>
      {views.length > 0 && (
        <p class="gv-muted">
          Shares its storage and version with <code>{views.join(', ')}</code>.
        </p>
      )}
      <ol class="gv-rail" aria-label={`Versions of ${name}`}>
        {events.map((event, index) => {
          if (repeats(event, events[index + 1])) return null;
          const first = events.slice(0, index).findLastIndex((each) => !repeats(each, event)) + 1;
          return (
            <Moment
              event={event}
              since={first < index ? events[first] : undefined}
              found={versionAt(events, index)}
              broken={firstBadWrite >= 0 && index >= firstBadWrite && index < clash}
            />
          );
        })}
      </ol>
    </details>
  );
}

function describe({ action, version, conflict }: VersionEvent, found: number | null): string {
  switch (action) {
    case 'created':
      return 'Created';
    case 'saved':
      return 'Saved for backward';
    case 'written':
      return conflict ? 'Overwritten while still needed' : 'Written in place';
    case 'needed':
      return conflict
        ? `Backward needs ${versionText(version)} but finds ${versionText(found)}`
        : 'Used by backward';
  }
}

interface MomentProps {
  event: VersionEvent;
  /** The first of the like writes that `event` ends. */
  since?: VersionEvent;
  found: number | null;
  broken: boolean;
}

function Moment({ event, since, found, broken }: MomentProps) {
  const { action, version, step, place, through, node } = event;
  const bad = event.conflict && (action === 'written' || action === 'needed');
  const { selection } = useHost();
  const chosen = node !== null && node === selection.node.value;
  return (
    <li
      class={`gv-stop gv-stop-${action}`}
      data-bad={bad || undefined}
      data-broken={broken || undefined}
      aria-current={chosen || undefined}
    >
      <span class="gv-marker">{versionText(version)}</span>
      <div>
        <p>
          <b>
            {describe(event, found)}
            {since && ' repeatedly'}
          </b>
          {through && (
            <>
              {' '}
              through <code>{through}</code>
            </>
          )}{' '}
          {step !== null && (
            <span class="gv-muted gv-nowrap">
              {since && since.step !== step ? 'up to' : 'in'} step {step}
            </span>
          )}
        </p>
        <SourceLine place={place} culprit={bad && action === 'written'} />
        <EvidenceLinks place={place} node={node} />
      </div>
    </li>
  );
}
