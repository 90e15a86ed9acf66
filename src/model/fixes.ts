// What the views show of applying and verifying a fix. Only JupyterLab can do either.
import type { ReadonlySignal } from '@preact/signals';
import type { Finding, Fix, Place } from './trace';

export type Applying =
  | { state: 'idle' }
  | { state: 'proposed' }
  | { state: 'refused'; reason: string }
  | { state: 'applied'; edited: Place[]; problem?: string };

/** Running the cell at `place`, or else reloading `modules`. An `optional` one starts unticked. */
export interface Step {
  name: string;
  why: string;
  place?: Place;
  modules: string[];
  optional: boolean;
  traced: boolean;
}

/** What gives the kernel the edited code. It is `unknown` to a kernel that did not make the trace. */
export type Rerunning =
  | { state: 'idle' | 'asking' | 'unknown' | 'done' }
  | { state: 'planned'; steps: Step[]; restart: string | null }
  | { state: 'running' | 'stopped'; name: string };

/** What the kernel would run. Nothing has run yet. */
export interface Plan {
  warning: string;
  cells: { count: number | null; text: string; required: boolean }[];
  steps: number;
  timeout: number;
}

export interface Progress {
  fixed: boolean;
  part: string | null;
  step: number | null;
}

export type Outcome =
  | 'resolved'
  | 'still there'
  | 'another finding'
  | 'trains worse'
  | 'could not reproduce'
  | 'could not run';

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
  /** Shows what would run again, and edits nothing until `run`. */
  propose: () => void;
  undo: () => void;
  rerunning: ReadonlySignal<Rerunning>;
  run: (steps: Step[]) => void;
  verifying: ReadonlySignal<Verifying>;
  /** Asks for the plan; `start` carries it out. */
  ask: () => void;
  start: (timeout: number, skip: number[]) => void;
  cancel: () => void;
}

export type ControlsFor = (finding: Finding, fix: Fix) => FixControls;
