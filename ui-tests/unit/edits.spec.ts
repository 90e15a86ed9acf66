import { expect, test } from '@playwright/test';
import { applyEdits, differingSpan, holdsEdits, placeOf } from '../../src/model/edits';
import type { Edit } from '../../src/model/trace';

const TEXT = 'a = 1\nb = 2\nc = 3';

function edit(start: number, original: string, text: string): Edit {
  const stop = start + original.split('\n').length - 1;
  return { file: null, cell: 4, cell_id: null, start, stop, text, original, digest: '' };
}

test('edits count the lines of the original', () => {
  const edits = [edit(1, 'a = 1\n', 'a = 0\nz = 9\n'), edit(3, 'c = 3\n', '')];
  expect(applyEdits(TEXT, edits).text).toBe('a = 0\nz = 9\nb = 2');
});

test('a changed line is refused, also one that the finding only quotes', () => {
  const stale = edit(2, 'b = 7\n', 'b = 8\n');
  const reason = 'Cell 4 has changed since the trace: line 2 was `b = 7` and is now `b = 2`';
  expect(applyEdits(TEXT, [stale]).refusal).toContain(reason);
  expect(applyEdits(TEXT, [edit(1, 'a = 1\n', '')], [placeOf(stale)]).refusal).toContain(reason);
});

test('edits that overlap, or replace more than they show, are refused', () => {
  const first = edit(1, 'a = 1\n', '');
  expect(applyEdits(TEXT, [first, first]).refusal).toContain('malformed');
  expect(applyEdits(TEXT, [{ ...first, stop: 4 }]).refusal).toContain('malformed');
});

test('a fix is recognised once made, whether it replaces, inserts or deletes', () => {
  const replacing = edit(3, 'c = 3\n', 'c = 4\n');
  const inserting = edit(1, 'a = 1\n', 'a = 1\nz = 9\n');
  const deleting = edit(1, 'a = 1\nb = 2\n', 'a = 1\n');
  for (const edits of [[replacing], [inserting], [deleting], [replacing, inserting]]) {
    expect(holdsEdits(TEXT, edits)).toBe(false);
    expect(holdsEdits(applyEdits(TEXT, edits).text ?? '', edits)).toBe(true);
  }
});

test('the replaced span never splits a character', () => {
  expect(differingSpan('x = "😀"', 'x = "😁"')).toEqual({ from: 5, to: 7, text: '😁' });
  expect(differingSpan('aa', 'aaa')).toEqual({ from: 2, to: 2, text: 'a' });
});
