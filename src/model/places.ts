import type { Finding, Place } from './trace';

/** A place of a finding, with the words that go under it. */
export interface Annotation {
  place: Place;
  label: string;
  culprit: boolean;
}

/** Whether the first fix with edits leaves the culprit's own line as it is. */
export function isMendedElsewhere({ culprit, fixes }: Finding): boolean {
  const edits = fixes.find((fix) => fix.edits.length > 0)?.edits ?? [];
  const holds = (text: string) => text.split('\n').includes(culprit.source);
  return edits.length > 0 && !edits.some(({ original, text }) => holds(original) && !holds(text));
}

const spanKey = ({ file, cell, line, column }: Place) => [file, cell, line, column].join();

export function annotationsOf({ culprit, label, related }: Finding): Annotation[] {
  const telling = related.filter((place) => place.label || spanKey(place) !== spanKey(culprit));
  return [
    { place: culprit, label, culprit: true },
    ...telling.map((place) => ({ place, label: place.label || place.role, culprit: false })),
  ];
}

/** The place's span in UTF-16 units of `source`; the whole statement where columns are unknown. */
export function spanOf({ source, column, end_column }: Place): { from: number; to: number } {
  const units = (points: number) =>
    Array.from(source).slice(0, Math.max(points, 0)).join('').length;
  const from = column === null ? source.length - source.trimStart().length : units(column);
  const to = end_column === null ? source.trimEnd().length : units(end_column);
  return { from, to: Math.max(from, to) };
}

export function placeName({ file, cell, line }: Place): string {
  const holder = file?.split(/[\\/]/).at(-1) ?? (cell === null ? 'Cell' : `Cell ${cell}`);
  if (line !== null) return `${holder}, line ${line}`;
  return file === null && cell === null ? 'Unknown line' : holder;
}

/** The line, from 1, that now holds the traced source: where it was, or its only copy. */
export function findLine(lines: readonly string[], { line, source }: Place): number | null {
  const matches = (text: string | undefined) => text?.trimEnd() === source.trimEnd();
  if (line === null || source.trim() === '') return null;
  if (matches(lines[line - 1])) return line;
  const first = lines.findIndex(matches);
  return first >= 0 && first === lines.findLastIndex(matches) ? first + 1 : null;
}
