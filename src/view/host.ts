import type { ReadonlySignal, Signal } from '@preact/signals';
import { createContext } from 'preact';
import { useContext } from 'preact/hooks';
import type { ControlsFor } from '../model/fixes';
import type { TraceFeed } from '../model/feed';
import type { Selection, View } from '../model/selection';
import type { Place } from '../model/trace';

export const DEFAULT_MAX_BOXES = 300;

/** What the surroundings give a workbench. Optional abilities are left out of its interface. */
export interface Host {
  feed: TraceFeed;
  selection: Selection;
  view: Signal<View>;
  /** A "panel" fills a given height; an "inline" workbench is as tall as its content. */
  fit: 'panel' | 'inline';
  maxBoxes?: ReadonlySignal<number>;
  goTo?: (place: Place) => void;
  /** Applies and verifies fixes. */
  controlsFor?: ControlsFor;
  /** Runs the traced cell again, with `--deep`. */
  traceDeeply?: () => void;
  /** The standalone workbench's text, for exporting a page. */
  script?: () => Promise<string | null>;
}

export const HostContext = createContext<Host | null>(null);

export function useHost(): Host {
  const host = useContext(HostContext);
  if (!host) throw new Error('A view was rendered outside a workbench.');
  return host;
}
