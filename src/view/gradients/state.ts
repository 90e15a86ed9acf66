import { signal } from '@preact/signals';
import type { Measure } from '../../model/layers';
import type { Selection } from '../../model/selection';
import { useHost } from '../host';

/** What the user has done in the view. It outlives a visit to the graph. */
class State {
  /** The step whose readings are shown; null follows the latest. */
  readonly pinned = signal<number | null>(null);
  readonly query = signal('');
  readonly order = signal<{ measure: Measure; sign: number } | null>(null);
  readonly folds = signal<ReadonlyMap<string, boolean>>(new Map());
  /** The layer whose details are open. Undefined leaves the choice to the finding. */
  readonly layer = signal<string | null | undefined>(undefined);
  readonly measure = signal<Measure>('gradient_norm');
}

const states = new WeakMap<Selection, State>();

export function useViewState(): State {
  const { selection } = useHost();
  const state = states.get(selection) ?? new State();
  states.set(selection, state);
  return state;
}
