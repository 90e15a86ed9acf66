// Decides which cells carry which marks.
import { ViewPlugin } from '@codemirror/view';
import { EditorExtensionRegistry, type IEditorExtensionRegistry } from '@jupyterlab/codemirror';
import { effect, signal, type Signal } from '@preact/signals';
import { annotationsOf } from '../model/places';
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

/** Every culprit of a trace, and the related places of its chosen finding. */
function wantedMarks(open: OpenTrace): Mark[] {
  return (open.feed.trace.value?.findings ?? []).flatMap((finding) => {
    const chosen = finding === open.selection.finding.value;
    return annotationsOf(finding)
      .filter(({ culprit }) => chosen || (culprit && finding.severity !== 'note'))
      .map((annotation) => ({ ...annotation, title: finding.title }));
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
