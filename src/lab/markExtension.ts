// Underlines places in a CodeMirror editor, with a hover, until their line is edited.
import { StateEffect, StateField, type Extension, type Text } from '@codemirror/state';
import { Decoration, EditorView, hoverTooltip, type DecorationSet } from '@codemirror/view';
import { findLine, spanOf, type Annotation } from '../model/places';
import { withoutBackticks } from '../view/format';

export interface Mark extends Annotation {
  title: string;
  /** Where the first fix changes this line, or adds one beside it. */
  fix?: 'changed' | 'above' | 'below';
}

export const setMarks = StateEffect.define<readonly Mark[]>();

function decorate(doc: Text, marks: readonly Mark[]): DecorationSet {
  const lines = doc.toJSON();
  const ranges = marks.flatMap((mark) => {
    const number = findLine(lines, mark.place);
    if (number === null) return [];
    const line = doc.line(number);
    if (mark.fix)
      return Decoration.line({ class: `gv-mark-fix-${mark.fix}`, mark }).range(line.from);
    const span = spanOf(mark.place);
    const [from, to] = [line.from + span.from, Math.min(line.from + span.to, line.to)];
    const className = mark.culprit ? 'gv-mark-culprit' : 'gv-mark-related';
    return from < to ? Decoration.mark({ class: className, mark }).range(from, to) : [];
  });
  return Decoration.set(ranges, true);
}

const field = StateField.define<DecorationSet>({
  create: () => Decoration.none,
  update(marks, { effects, docChanged, changes, startState, newDoc }) {
    for (const effect of effects) if (effect.is(setMarks)) return decorate(newDoc, effect.value);
    if (!docChanged) return marks;
    const isIntact = (from: number) =>
      startState.doc.lineAt(from).text === newDoc.lineAt(changes.mapPos(from, 1)).text;
    return marks.update({ filter: isIntact }).map(changes);
  },
  provide: (self) => EditorView.decorations.from(self),
});

const hover = hoverTooltip(({ state }, position) => {
  const found: Mark[] = [];
  state.field(field).between(state.doc.lineAt(position).from, position, (_, to, { spec }) => {
    const { mark } = spec as { mark: Mark };
    if (mark.fix || to >= position) found.push(mark);
  });
  if (found.length === 0) return null;
  const dom = document.createElement('div');
  dom.className = 'gv-hover';
  dom.setAttribute('role', 'tooltip');
  const add = (tag: 'b' | 'span', text: string) => {
    dom.appendChild(document.createElement(tag)).textContent = withoutBackticks(text);
  };
  for (const { label } of found) if (label) add('b', label);
  for (const title of new Set(found.map((mark) => mark.title))) add('span', title);
  return { pos: position, create: () => ({ dom }) };
});

export const markExtension: Extension = [field, hover];
