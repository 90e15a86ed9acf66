import { placeName } from './places';
import type { Edit, Place } from './trace';

export type Edited = { text: string; refusal?: never } | { text?: never; refusal: string };

export const MALFORMED = 'This fix is malformed: its edits do not match the lines that they name.';

export const linesIn = (text: string) => (text ? text.replace(/\r?\n$/, '').split(/\r?\n/) : []);

export function placeOf(edit: Omit<Edit, 'stop' | 'text' | 'digest'>): Place {
  const { file, cell, cell_id, start, original } = edit;
  const source = linesIn(original)[0] ?? '';
  const unknown = { column: null, end_column: null, function: null, module: null };
  return { file, cell, cell_id, line: start, source, library: [], ...unknown };
}

export const holderKey = ({ file, cell, cell_id }: Edit | Place) =>
  JSON.stringify([file, cell, cell_id]);

export const holderName = (place: Place) => placeName({ ...place, line: null });

/** Edits that touch are read as one. */
export function joinAdjacent(edits: Edit[]): Edit[] {
  const joined: Edit[] = [];
  for (const edit of edits) {
    const last = joined.at(-1);
    if (last && holderKey(last) === holderKey(edit) && last.stop === edit.start) {
      const [original, text] = [last.original + edit.original, last.text + edit.text];
      joined[joined.length - 1] = { ...last, stop: edit.stop, original, text };
    } else joined.push(edit);
  }
  return joined;
}

/** The text of one cell or file after its edits. Each of `witnesses` must still be on its line. */
export function applyEdits(text: string, edits: Edit[], witnesses: Place[] = []): Edited {
  const lines = text.split('\n');
  const ordered = [...edits].sort((a, b) => b.start - a.start);
  for (const [index, edit] of ordered.entries()) {
    const replaced = linesIn(edit.original);
    const fits =
      edit.start >= 1 && replaced.length > 0 && replaced.length === edit.stop - edit.start;
    if (!fits || edit.stop > (ordered[index - 1]?.start ?? Infinity)) {
      return { refusal: MALFORMED };
    }
  }
  const expected = edits.flatMap((edit) =>
    linesIn(edit.original).map((source, at) => ({
      ...placeOf(edit),
      line: edit.start + at,
      source,
    })),
  );
  for (const place of [...expected, ...witnesses]) {
    const refusal = changeAt(place, lines);
    if (refusal) return { refusal };
  }
  for (const { start, stop, text: written } of ordered) {
    lines.splice(start - 1, stop - start, ...linesIn(written));
  }
  return { text: lines.join('\n') };
}

/** Whether the text reads as it would after these edits. */
export function holdsEdits(text: string, edits: Edit[]): boolean {
  const lines = text.split('\n');
  let shift = 0;
  return edits
    .toSorted((a, b) => a.start - b.start)
    .every(({ start, original, text: written }) => {
      const [old, wanted] = [linesIn(original), linesIn(written)];
      const first = start - 1 + shift;
      const holds = (part: string[]) =>
        part.every((line, at) => lines[first + at]?.trimEnd() === line.trimEnd());
      shift += wanted.length - old.length;
      // What a deletion leaves was there before it too.
      return holds(wanted) && !(old.length > wanted.length && holds(old));
    });
}

function changeAt(place: Place, lines: string[]): string | null {
  const { line, source } = place;
  const now = line === null ? source : lines[line - 1];
  if (now?.trimEnd() === source.trimEnd()) return null;
  const found =
    now === undefined
      ? 'is gone'
      : now.trim() === source.trim()
        ? 'is indented differently now'
        : now.trim()
          ? `is now \`${now.trim()}\``
          : 'is now blank';
  const was = source.trim() ? `\`${source.trim()}\`` : 'blank';
  return `${holderName(place)} has changed since the trace: line ${line} was ${was} and ${found}.`;
}

/** The smallest span of `before` that has to be replaced, so that cursors and marks elsewhere stay. */
export function differingSpan(before: string, after: string) {
  const [old, wanted] = [Array.from(before), Array.from(after)];
  const most = Math.min(old.length, wanted.length);
  let head = 0;
  let tail = 0;
  while (head < most && old[head] === wanted[head]) head++;
  while (tail < most - head && old.at(-1 - tail) === wanted.at(-1 - tail)) tail++;
  return {
    from: old.slice(0, head).join('').length,
    to: old.slice(0, old.length - tail).join('').length,
    text: wanted.slice(head, wanted.length - tail).join(''),
  };
}
