// Decides which cells carry which marks.
import { ViewPlugin } from '@codemirror/view';
import { EditorExtensionRegistry, type IEditorExtensionRegistry } from '@jupyterlab/codemirror';
import { effect, signal, type Signal } from '@preact/signals';
import { linesIn, placeOf } from '../model/edits';
import { annotationsOf } from '../model/places';
import type { Finding } from '../model/trace';
import { markExtension, setMarks, type Mark } from './markExtension';
import type { NotebookTraces } from './NotebookTraces';
import { cellHolding } from './places';
import { settings } from './settings';
import type { OpenTrace } from './traces';

// Keyed by cell model, because an off-screen cell's editor is made later.
const byCell = new WeakMap<object, Signal<readonly Mark[]>>();

function marksOf(cell: object): Signal<readonly Mark[]> {
  const marks = byCell.get(cell) ?? signal([]);
  byCell.set(cell, marks);
  return marks;
}

export function registerMarks(registry: IEditorExtensionRegistry): void {
  registry.addExtension({
    name: 'gradviz:marks',
    factory: ({ model }) => {
      const follower = ViewPlugin.define((view) => ({
        destroy: marksOf(model).subscribe((marks) => {
          // An editor takes no transaction while it is being built.
          queueMicrotask(() => view.dispatch({ effects: setMarks.of(marks) }));
        }),
      }));
      return EditorExtensionRegistry.createImmutableExtension([markExtension, follower]);
    },
  });
}

/** Every culprit of a trace, and the related places and first fix of its chosen finding. */
function wantedMarks(open: OpenTrace): Mark[] {
  return (open.feed.trace.value?.findings ?? []).flatMap((finding) => {
    const chosen = finding === open.selection.finding.value;
    const marks = annotationsOf(finding)
      .filter(({ culprit }) => chosen || (culprit && finding.severity !== 'note'))
      .map((annotation) => ({
        ...annotation,
        culprit: annotation.culprit && finding.severity !== 'note',
        title: finding.title,
      }));
    return chosen ? [...marks, ...fixMarks(finding)] : marks;
  });
}

function fixMarks({ fixes, title }: Finding): Mark[] {
  const best = fixes.find(({ edits }) => edits.length > 0);
  return (best?.edits ?? []).flatMap((edit) => {
    const [old, wanted] = [linesIn(edit.original), linesIn(edit.text)];
    const mark = (source: string, at: number, fix: Mark['fix']): Mark => {
      const place = { ...placeOf(edit), line: edit.start + at, source };
      return { place, label: `Fix: ${best?.title}`, culprit: false, title, fix };
    };
    const changed = old.flatMap((line, at) =>
      wanted.includes(line) ? [] : mark(line, at, 'changed'),
    );
    if (changed.length > 0) return changed;
    return mark(old[0] ?? '', 0, wanted[0] === old[0] ? 'below' : 'above');
  });
}

const keyOf = ({ place, label, title }: Mark) =>
  JSON.stringify([place.cell_id ?? place.cell, place.line, place.column, label, title]);

export function markNotebook(traces: NotebookTraces): void {
  const { panel } = traces;
  let shown = '[]';
  const stop = effect(() => {
    const marked = settings.markEditor.value ? traces.marked.value : [];
    // Cells that share a model may blame the same place in the same words.
    const marks = [
      ...new Map(marked.flatMap(wantedMarks).map((mark) => [keyOf(mark), mark])).values(),
    ];
    // A live trace changes ten times a second; its marks seldom do.
    const ids = marked.map(({ feed }) => feed.trace.value?.id);
    const wanted = JSON.stringify(marks.length ? [ids, marks] : []);
    if (wanted === shown) return;
    shown = wanted;
    const holders = marks.map(({ place }) => cellHolding(panel, place));
    for (const cell of panel.context.model.cells) {
      const own = marks.filter((_, index) => holders[index] === cell);
      if (own.length > 0 || marksOf(cell).peek().length > 0) marksOf(cell).value = own;
    }
  });
  panel.disposed.connect(() => stop());
}
