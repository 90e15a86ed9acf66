import { diffArrays } from 'diff';
import type { ComponentChildren } from 'preact';
import { joinAdjacent, linesIn, placeOf } from '../../model/edits';
import type { Edit } from '../../model/trace';
import { breakable } from '../parts/breakable';
import { PlaceLink } from '../parts/Source';

// Edits come from saved outputs too, and a crafted one must not hang the page.
const BOUNDED = { maxEditLength: 400 };
const TOKEN = /\d[\d.]*(?:e[+-]?\d+)?|[\p{L}\d_]+|[-+*/]=|\s+|./gu;
const HIDDEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/** Spells out characters that could make code look like other code. */
function visible(line: string): string {
  return line.replace(HIDDEN, (each) =>
    each === '\t' ? each : `\\u{${each.codePointAt(0)?.toString(16)}}`,
  );
}

export function Diff({ edits }: { edits: Edit[] }) {
  return (
    <div class="gv-diff" role="group" aria-label="Changes">
      {joinAdjacent(edits).map((edit) => (
        <>
          <div class="gv-diff-head">
            <PlaceLink place={placeOf(edit)} />
          </div>
          <Hunk edit={edit} />
        </>
      ))}
    </div>
  );
}

const indentOf = (line: string) => Math.max(line.search(/[^ \t]/), 0);

function Hunk({ edit: { original, text } }: { edit: Edit }) {
  const margin = [...linesIn(original), ...linesIn(text)]
    .filter((line) => line.trim())
    .reduce((least, line) => Math.min(least, indentOf(line)), Infinity);
  const shown = (code: string) => linesIn(code).map((line) => visible(line.slice(margin)));
  const [before, after] = [shown(original), shown(text)];
  const parts = diffArrays(before, after, BOUNDED) ?? [
    { value: before, removed: true, added: false },
    { value: after, removed: false, added: true },
  ];
  return (
    <>
      {parts.map(({ value, added, removed }, index) => {
        const other = parts[removed ? index + 1 : index - 1];
        const paired =
          (removed ? other?.added : other?.removed) && other?.value.length === value.length;
        return value.map((line, at) => {
          const Tag = added ? 'ins' : removed ? 'del' : 'span';
          const twin = paired && (added || removed) ? other.value[at] : undefined;
          return (
            <Tag class="gv-diff-line">
              <code style={{ '--gv-indent': indentOf(line) }}>
                {twin === undefined ? breakable(line) : stressed(line, twin)}
              </code>
            </Tag>
          );
        });
      })}
    </>
  );
}

/** The line, with the words that its twin lacks marked. */
function stressed(line: string, twin: string): ComponentChildren {
  const tokens = (text: string) => text.match(TOKEN) ?? [];
  const parts = diffArrays<string>(tokens(twin), tokens(line), BOUNDED) ?? [
    { value: [line], added: false, removed: false },
  ];
  return parts.map(({ value, added, removed }) => {
    const text = !removed && breakable(value.join(''));
    return added ? <mark>{text}</mark> : text;
  });
}
