import { layerNamedBy } from '../../model/layers';
import { annotationsOf, isMendedElsewhere, type Annotation } from '../../model/places';
import type { View } from '../../model/selection';
import type { Finding } from '../../model/trace';
import { wasTraced } from '../../model/verdict';
import { FixCard } from '../fixes/FixCard';
import { counted } from '../format';
import { useHost } from '../host';
import { Icon } from '../parts/Icon';
import { Prose } from '../parts/Prose';
import { LibraryFrames, PackageSource, PlaceLink, SourceLine } from '../parts/Source';

export function FindingCard({ finding }: { finding: Finding }) {
  const { selection, feed } = useHost();
  const trace = feed.trace.value;
  const chosen = selection.finding.value?.id === finding.id;
  const { severity, kind, step, count, title } = finding;
  return (
    <article class={`gv-finding gv-${severity}`} aria-label={`${severity}: ${kind}`}>
      <button
        type="button"
        class="gv-finding-head"
        aria-expanded={chosen}
        onClick={() => selection.chooseFinding(chosen ? null : finding.id)}
      >
        <span class="gv-finding-kind">
          <Icon name={severity} />
          <b>{severity}</b> {kind}
          {trace && wasTraced(trace) && ` · step ${step}`}
          {count > 1 && ` · ${counted(count, 'time')}`}
        </span>
        <span class="gv-finding-title">
          <Prose text={title} />
        </span>
      </button>
      {chosen && <FindingBody finding={finding} />}
    </article>
  );
}

function tagOf(finding: Finding): string {
  if (finding.severity === 'note') return 'here';
  return isMendedElsewhere(finding) ? 'starts here' : 'cause';
}

function FindingBody({ finding }: { finding: Finding }) {
  return (
    <div class="gv-finding-body">
      <ol class="gv-excerpts" aria-label="Source">
        {byLine(annotationsOf(finding)).map((line) => (
          <Excerpt line={line} tag={tagOf(finding)} />
        ))}
      </ol>
      <EvidenceLinks finding={finding} />
      {finding.fixes.map((fix) => (
        <FixCard finding={finding} fix={fix} />
      ))}
      <Remarks word="help" texts={finding.help} />
      <Remarks word="note" texts={finding.notes} />
      <LibraryFrames place={finding.culprit} />
    </div>
  );
}

type Line = [Annotation, ...Annotation[]];

/** Each source line is quoted once, with all that is said about it. */
function byLine(annotations: Annotation[]): Line[] {
  const lines = new Map<string, Line>();
  for (const annotation of annotations) {
    const { file, cell, line, source } = annotation.place;
    const key = JSON.stringify([file, cell, line, source]);
    lines.set(key, [...(lines.get(key) ?? []), annotation] as Line);
  }
  return [...lines.values()];
}

function Excerpt({ line, tag }: { line: Line; tag: string }) {
  const [{ place, culprit }, ...others] = line;
  const inner = line.find((each) => each.place.inside);
  return (
    <li class={culprit ? 'gv-excerpt gv-culprit' : 'gv-excerpt'}>
      <div class="gv-excerpt-head">
        <PlaceLink place={place} />
        {culprit && <span class="gv-tag gv-tag-culprit">{tag}</span>}
      </div>
      <div>
        <SourceLine place={place} culprit={culprit} also={others.map((other) => other.place)} />
        {line.map(
          ({ label }) =>
            label && (
              <p class="gv-excerpt-label">
                <Prose text={label} />
              </p>
            ),
        )}
        {inner && <PackageSource place={inner.place} culprit={inner.culprit} />}
      </div>
    </li>
  );
}

function Remarks({ word, texts }: { word: 'note' | 'help'; texts: readonly string[] }) {
  return (
    <>
      {texts.map((text) => (
        <p class={`gv-remark gv-remark-${word}`}>
          <b>{word}</b>
          <span>
            <Prose text={text} />
          </span>
        </p>
      ))}
    </>
  );
}

function EvidenceLinks({ finding }: { finding: Finding }) {
  const { view, feed } = useHost();
  const history = feed.trace.value?.history;
  const links: [View, string, boolean][] = [
    ['graph', 'See the graph', finding.graph !== null],
    ['versions', 'See the versions', finding.timelines.length > 0],
    ['nonfinite', 'See the NaN path', finding.path.length > 0],
    ['gradients', 'See the gradients', Boolean(history && layerNamedBy(finding, history))],
    ['memory', 'See the memory', finding.kind === 'out-of-memory'],
  ];
  return (
    <div class="gv-actions">
      {links.map(
        ([target, label, available]) =>
          available && (
            <button type="button" class="gv-button" onClick={() => (view.value = target)}>
              {label}
            </button>
          ),
      )}
    </div>
  );
}
