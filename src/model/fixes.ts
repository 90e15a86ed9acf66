// What the views show of applying and verifying a fix. Only JupyterLab can do either.
import type { ReadonlySignal } from '@preact/signals';
import type { Finding, Fix, Place } from './trace';

/** The cells and files whose text the kernel does not have yet, and the cells that give it to it. */
export interface Rerun {
  edited: Place[];
  runAgain: Place[];
}

export type Applying =
  | { state: 'idle' }
  | { state: 'refused'; reason: string; rerun?: Rerun }
  | { state: 'applied'; rerun: Rerun; problem?: string };

/** What the kernel would run. Nothing has run yet. */
export interface Plan {
  warning: string;
  cells: { count: number | null; text: string }[];
  steps: number;
  timeout: number;
}

export interface Progress {
  fixed: boolean;
  part: string | null;
  step: number | null;
}

export type Outcome =
  'resolved' | 'still there' | 'another finding' | 'could not reproduce' | 'could not run';

export type Losses = [step: number, loss: number][];

export interface Result {
  outcome: Outcome;
  reason: string;
  notes: string[];
  table: [topic: string, before: string, after: string][];
  before: Losses;
  after: Losses;
}

export type Verifying =
  | { state: 'idle' }
  | { state: 'asking' }
  | { state: 'planned'; plan: Plan }
  | { state: 'running'; progress: Progress }
  | { state: 'done'; result: Result }
  | { state: 'refused'; reason: string };

export interface FixControls {
  applying: ReadonlySignal<Applying>;
  apply: () => void;
  undo: () => void;
  verifying: ReadonlySignal<Verifying>;
  /** Asks for the plan; `start` carries it out. */
  ask: () => void;
  start: (timeout: number) => void;
  cancel: () => void;
}

export type ControlsFor = (finding: Finding, fix: Fix) => FixControls;
