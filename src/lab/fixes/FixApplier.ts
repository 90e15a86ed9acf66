import type { JupyterFrontEnd } from '@jupyterlab/application';
import { isCodeCellModel, type ICellModel } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { signal } from '@preact/signals';
import type { Applying, Step } from '../../model/fixes';
import {
  applyEdits,
  differingSpan,
  holderKey,
  holdsEdits,
  holderName,
  MALFORMED,
  placeOf,
} from '../../model/edits';
import type { Edit, Place } from '../../model/trace';
import { cellHolding, openDocument } from '../places';
import { Rerunner, type Question } from './Rerunner';

type SharedText = Pick<ICellModel['sharedModel'], 'getSource' | 'updateSource'> & {
  changed: { connect: (slot: () => void) => void; disconnect: (slot: () => void) => void };
  undoManager?: { stopCapturing: () => void } | null;
};

interface Change {
  place: Place;
  cell?: ICellModel;
  shared: SharedText;
  before: string;
  after: string;
  save?: () => Promise<void>;
}

type Subject = Omit<Question, 'edited'>;

/** A cell or file whose text is no longer what the trace ran. It may have the fix `already`. */
interface Outdated {
  cell?: ICellModel;
  reason: string;
  already: boolean;
}

/** Makes one fix's edits, all or none, as one undoable edit in each cell or file. */
export class FixApplier {
  readonly status = signal<Applying>({ state: 'idle' });
  readonly rerunner = new Rerunner();
  private made: Change[] = [];

  constructor(private readonly app: JupyterFrontEnd) {}

  async apply(subject: Subject): Promise<void> {
    if (await this.make(subject)) this.ask(subject, this.made);
  }

  async propose(subject: Subject): Promise<void> {
    const changes = await this.changesFor(subject);
    if (!changes) return;
    this.status.value = { state: 'proposed' };
    this.ask(subject, changes);
  }

  run(subject: Subject, steps: Step[]): Promise<void> {
    const isProposed = this.status.peek().state === 'proposed';
    return this.rerunner.run(steps, async () => !isProposed || this.make(subject));
  }

  undo(): void {
    const status = this.status.peek();
    if (status.state !== 'applied') return this.reset();
    const touched = this.made.find(
      ({ shared, before, after }) => ![before, after].includes(shared.getSource()),
    );
    if (touched) {
      const problem = `${holderName(touched.place)} was edited after the fix. Use Undo in its editor.`;
      this.status.value = { ...status, problem };
      return;
    }
    for (const { shared, before, save } of [...this.made]) {
      rewrite(shared, before);
      void save?.();
    }
  }

  private async make(subject: Subject): Promise<boolean> {
    const changes = await this.changesFor(subject);
    if (!changes) return false;
    for (const { shared, after } of changes) rewrite(shared, after);
    this.made = changes;
    for (const { shared } of changes) shared.changed.connect(this.noticeUndo);
    const applied = { state: 'applied', edited: changes.map(({ place }) => place) } as const;
    try {
      for (const { save } of changes) await save?.();
    } catch {
      this.rerunner.forget();
      this.status.value = {
        ...applied,
        problem: 'Saving failed. Save the file, and restart the kernel.',
      };
      return false;
    }
    this.status.value = applied;
    return true;
  }

  private async changesFor(subject: Subject): Promise<Change[] | void> {
    const { panel, finding, fix } = subject;
    const changes: Change[] = [];
    for (const key of new Set(fix.edits.map(holderKey))) {
      const edits = fix.edits.filter((edit) => holderKey(edit) === key);
      const witnesses = [finding.culprit, ...finding.related].filter(
        (place) => holderKey(place) === key && place.source.trim() !== '',
      );
      const change = await this.prepare(panel, edits, witnesses);
      if (typeof change === 'string') return this.refuse(change);
      if ('reason' in change) {
        this.refuse(change.reason);
        const { cell, already } = change;
        if (already) this.ask(subject, [{ cell, after: cell?.sharedModel.getSource() ?? '' }]);
        return;
      }
      changes.push(change);
    }
    // Opening a file takes time, in which the user may type or click again.
    if (this.made.length > 0) return;
    if (changes.some(({ shared, before }) => shared.getSource() !== before)) {
      return this.refuse('The source changed while the fix was being applied.');
    }
    if (new Set(changes.map(({ shared }) => shared)).size < changes.length) {
      return this.refuse(
        'The fix edits two different runs of one cell. Run the cells in order and trace again.',
      );
    }
    return changes;
  }

  private ask(subject: Subject, changes: Pick<Change, 'cell' | 'after'>[]): void {
    const edited = changes.flatMap(({ cell, after }) => (cell ? [[cell, after] as const] : []));
    this.rerunner.ask({ ...subject, edited: new Map(edited) });
  }

  private readonly noticeUndo = (): void => {
    if (this.made.some(({ shared, before }) => shared.getSource() !== before)) return;
    for (const { shared } of this.made.splice(0)) shared.changed.disconnect(this.noticeUndo);
    this.reset();
  };

  private reset(): void {
    this.rerunner.forget();
    this.status.value = { state: 'idle' };
  }

  private refuse(reason: string): void {
    this.rerunner.forget();
    this.status.value = { state: 'refused', reason };
  }

  private async prepare(
    panel: NotebookPanel | null,
    edits: Edit[],
    witnesses: Place[],
  ): Promise<Change | Outdated | string> {
    const place = placeOf(edits[0] as Edit);
    const cell = panel && !panel.isDisposed ? cellHolding(panel, place) : undefined;
    // In the background, or it would cover the list of what to run next.
    const file = place.file === null ? null : await openDocument(this.app, place.file, false);
    const model = file?.content.model ?? cell;
    if (!model) {
      return place.file === null
        ? `${holderName(place)} has changed since the trace, or is no longer in the notebook. If you edited it, run it and the cells that use it again: objects keep the code that they were made with.`
        : `JupyterLab cannot open \`${place.file}\`. Make the change shown above in your own editor, then restart the kernel.`;
    }
    if (cell?.getMetadata('editable') === false) return `${holderName(place)} is read-only.`;
    const shared = model.sharedModel as SharedText;
    const before = shared.getSource();
    const { text, refusal } = applyEdits(before, edits, witnesses);
    if (refusal === MALFORMED) return refusal;
    if (refusal === undefined && !(await differs(before, edits[0]?.digest))) {
      return {
        place,
        cell,
        shared,
        before,
        after: text,
        save: file ? () => file.context.save() : undefined,
      };
    }
    // A cell that has run since the trace goes by a new number.
    const count = cell && isCodeCellModel(cell) ? cell.executionCount : null;
    const already = holdsEdits(before, edits);
    const reason = already
      ? `${holderName({ ...place, cell: count ?? place.cell })} already has this change, but the trace ran its old code.`
      : (refusal ??
        `${holderName(place)} has changed since the trace, outside the lines to be edited.`);
    return { cell, reason, already };
  }
}

/** Over plain HTTP a browser offers no hashing, and only the lines that the finding quotes are checked. */
async function differs(text: string, digest: string | undefined): Promise<boolean> {
  if (!digest || !isSecureContext) return false;
  // Python and IPython add or drop the last newline.
  for (const form of [text, `${text}\n`, text.replace(/\n+$/, '')]) {
    const hash = await crypto.subtle.digest('SHA-256', new TextEncoder().encode(form));
    const hex = Array.from(new Uint8Array(hash), (byte) => byte.toString(16).padStart(2, '0'));
    if (hex.join('') === digest) return false;
  }
  return true;
}

function rewrite(shared: SharedText, source: string): void {
  const { from, to, text } = differingSpan(shared.getSource(), source);
  // Otherwise the edit would merge with typing just before or after it.
  shared.undoManager?.stopCapturing();
  shared.updateSource(from, to, text);
  shared.undoManager?.stopCapturing();
}
