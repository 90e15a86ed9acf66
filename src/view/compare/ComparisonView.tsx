import type { ComponentChildren } from 'preact';
import type { Change, ComparisonData, Difference, Place } from '../../model/trace';
import { counted } from '../format';
import { breakable } from '../parts/breakable';
import { Icon } from '../parts/Icon';
import { Prose } from '../parts/Prose';
import { PackageSource, PlaceLink, SourceLine } from '../parts/Source';
import { Curves } from './Curves';

const STAGES: Record<Difference['stage'], string> = {
  parameters: 'before training',
  input: 'input',
  forward: 'forward pass',
  gradient: 'gradients',
  update: 'update',
};

const capital = (text: string) => text.replace(/^[a-z]/, (letter) => letter.toUpperCase());

export function ComparisonView({ comparison }: { comparison: ComparisonData }) {
  const { a, b, first, rounding, verdict, curves, notes, limits } = comparison;
  return (
    <SideBySide>
      <div class="gv-compare-column">
        <div class="gv-runs">
          {[a, b].map(({ label, verdict }, index) => (
            <div>
              <h3>
                <RunTag run={index ? 'B' : 'A'} /> {label}
              </h3>
              <p>
                <Prose text={capital(verdict)} />
              </p>
            </div>
          ))}
        </div>
        {first ? <Parting difference={first} /> : <h3 role="status">{capital(verdict)}</h3>}
        {rounding && <Parting difference={rounding} />}
        <Sentences texts={notes} />
        <Changes comparison={comparison} />
      </div>
      <div class="gv-compare-column">
        <Curves curves={curves} marked={first?.step} />
        {limits.length > 0 && (
          <div class="gv-more">
            <b>Not compared</b>
            <Sentences texts={limits} />
          </div>
        )}
      </div>
    </SideBySide>
  );
}

export function SideBySide({ children }: { children: ComponentChildren }) {
  return (
    <section class="gv-view gv-compare" aria-label="Comparison">
      <div class="gv-compare-columns">{children}</div>
    </section>
  );
}

export function RunTag({ run }: { run: 'A' | 'B' }) {
  return <span class={`gv-run gv-run-${run}`}>{run}</span>;
}

function Sentences({ texts }: { texts: string[] }) {
  if (texts.length === 0) return null;
  return (
    <ul class="gv-bullets">
      {texts.map((text) => (
        <li>
          <Prose text={capital(text)} />
        </li>
      ))}
    </ul>
  );
}

function Parting({ difference }: { difference: Difference }) {
  const { is_rounding, step, stage, title, place, other_place, run, notes } = difference;
  const severity = is_rounding ? 'note' : 'warning';
  const kind = is_rounding ? 'Rounding' : 'First difference';
  return (
    <article class={`gv-parting gv-${severity}`} aria-label={kind}>
      <span class="gv-finding-kind">
        <Icon name={severity} />
        <span>
          <b>{kind}</b> · step {step} · {STAGES[stage]}
        </span>
      </span>
      <h3 class="gv-finding-title">
        <Prose text={capital(title)} />
      </h3>
      {other_place && <Line run="A" place={other_place} />}
      <Line run={run} place={place} culprit />
      <Sentences texts={notes} />
    </article>
  );
}

function Line({ run, place, culprit }: { run: 'A' | 'B'; place: Place; culprit?: boolean }) {
  if (place.line === null) return null;
  return (
    <div class="gv-parting-line">
      <div>
        <RunTag run={run} /> <PlaceLink place={place} />
      </div>
      <SourceLine place={place} culprit={culprit} />
      <PackageSource place={place} culprit={culprit} />
    </div>
  );
}

function Changes({ comparison: { changes, omitted_changes } }: { comparison: ComparisonData }) {
  if (changes.length === 0) return null;
  return (
    <table class="gv-table gv-changes" aria-label="Settings that differ">
      <thead>
        <tr>
          <th scope="col">Settings that differ</th>
          <th scope="col">
            <RunTag run="A" />
          </th>
          <th scope="col">
            <RunTag run="B" />
          </th>
        </tr>
      </thead>
      <tbody>
        {changes.map((change) => (
          <tr>
            <th scope="row">
              {change.setting}
              <Whose change={change} />
            </th>
            {[change.a, change.b].map((text) => (
              <td>{text === null ? <span class="gv-muted">absent</span> : <code>{text}</code>}</td>
            ))}
          </tr>
        ))}
        {omitted_changes > 0 && (
          <tr>
            <td colSpan={3} class="gv-muted">
              and {counted(omitted_changes, 'other')}
            </td>
          </tr>
        )}
      </tbody>
    </table>
  );
}

function Whose({ change: { names, count, topic } }: { change: Change }) {
  const [name] = names;
  if (name === undefined)
    return topic === 'version' ? <span class="gv-muted"> version</span> : null;
  return (
    <div class="gv-muted" title={names.join('\n')}>
      <code>{breakable(name)}</code>
      {count > 1 && <span class="gv-nowrap"> and {count - 1} more</span>}
    </div>
  );
}
