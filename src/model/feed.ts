import { batch, signal } from '@preact/signals';
import { isRecord, parseTrace, type Parsed } from './parse';
import type { TraceData } from './trace';

// A running kernel sends a snapshot at least every two seconds.
const SILENCE_MS = 6000;

/** Of saved data whose run had not ended. It may have gone on, or died. */
export const UNFINISHED = 'Unfinished';

/** The ways in which a run loses its kernel. The last is all that is known where nobody watched. */
const ENDINGS = ['Kernel died', 'Kernel restarted', 'Kernel stopped', 'Kernel gone'] as const;
export type Ending = (typeof ENDINGS)[number];

export const isEnding = (value: unknown): value is Ending => ENDINGS.some((each) => each === value);

export interface StreamMessage {
  gradviz: 'snapshot' | 'progress';
  id: string;
  seq: number;
  trace?: unknown;
  changes?: unknown;
}

export function isStreamMessage(value: unknown): value is StreamMessage {
  return (
    isRecord(value) &&
    (value.gradviz === 'snapshot' || value.gradviz === 'progress') &&
    typeof value.id === 'string' &&
    typeof value.seq === 'number'
  );
}

/** The newest known state of one trace, from saved data and from the live stream. */
export class TraceFeed {
  readonly trace = signal<TraceData | null>(null);
  /** Why the latest data could not be read. An earlier good state stays in `trace`. */
  readonly problem = signal<string | null>(null);
  /** Why a trace that is still marked as running no longer updates. */
  readonly stalled = signal<string | null>(null);
  private seq = -1;
  /** Whether `trace` came straight from the kernel. What a notebook saves may be cut down. */
  private isWhole = false;
  private silence: ReturnType<typeof setTimeout> | undefined;

  get hasStreamed(): boolean {
    return this.seq >= 0;
  }

  get isLive(): boolean {
    return this.hasStreamed && this.trace.peek()?.status === 'running' && !this.stalled.peek();
  }

  /** Takes data saved in an output, a trait or a page, unless the kernel has sent as much. */
  load(data: unknown): void {
    const whole = this.isWhole ? this.trace.peek() : null;
    if (whole && isRecord(data) && data.id === whole.id) {
      const isLater = whole.status === 'running' || Number(data.seconds) > whole.seconds;
      if (data.status === 'running' || !isLater) return;
    }
    this.isWhole = false;
    this.show(parseTrace(data));
  }

  loadWhole(data: unknown): void {
    this.show(parseTrace(data));
    this.isWhole = true;
  }

  receive(message: StreamMessage): void {
    if (message.seq <= this.seq) return;
    const parsed =
      message.gradviz === 'snapshot' ? parseTrace(message.trace) : this.changed(message.changes);
    if (!parsed) return;
    this.seq = message.seq;
    this.isWhole = true;
    this.show(parsed);
  }

  /** Records why no messages are coming. The next one undoes it. */
  stall(reason: string): void {
    clearTimeout(this.silence);
    if (this.trace.peek()?.status === 'running') this.stalled.value = reason;
  }

  private changed(changes: unknown): Parsed | null {
    const current = this.trace.peek();
    if (!current || !isRecord(changes)) return null;
    const { format, id, status } = current;
    const parsed = parseTrace({ format, id, status, ...changes });
    if (!parsed.trace) return parsed;
    // Untouched fields keep their identity, so views skip the work that depends on them.
    const fields = Object.entries(parsed.trace).filter(([name]) => name in changes);
    return { trace: { ...current, ...Object.fromEntries(fields) } };
  }

  private show({ trace, problem }: Parsed): void {
    const current = this.trace.peek();
    if (trace?.status === 'running' && current && current.status !== 'running') return;
    batch(() => {
      this.problem.value = problem ?? null;
      if (!trace) return;
      this.trace.value = trace;
      this.stalled.value = null;
      clearTimeout(this.silence);
      if (trace.status === 'running') {
        this.silence = setTimeout(() => this.stall('No updates'), SILENCE_MS);
      }
    });
  }
}
