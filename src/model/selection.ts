import { batch, computed, signal } from '@preact/signals';
import type { TraceFeed } from './feed';
import type { Finding, Graph } from './trace';

export const VIEWS = ['findings', 'graph', 'versions', 'nonfinite', 'gradients', 'memory'] as const;
export type View = (typeof VIEWS)[number];

export function isView(value: unknown): value is View {
  return VIEWS.some((view) => view === value);
}

/** The finding and node that every view of a trace is focused on. */
export class Selection {
  /** Undefined until someone chooses, so that the worst finding is shown as it appears. */
  private readonly chosen = signal<string | null | undefined>(undefined);
  private readonly pick = signal<{ node: number; finding: string | null } | null>(null);

  constructor(private readonly feed: TraceFeed) {}

  readonly finding = computed((): Finding | null => {
    const findings = this.feed.trace.value?.findings ?? [];
    if (this.chosen.value === null) return null;
    return findings.find(({ id }) => id === this.chosen.value) ?? findings[0] ?? null;
  });

  /** The finding's own graph where it has one, else that of an ordinary step. */
  readonly graph = computed(
    (): Graph | null => this.finding.value?.graph ?? this.feed.trace.value?.graph ?? null,
  );

  /** An id in `graph`. It lapses when another finding takes the focus. */
  readonly node = computed((): number | null => {
    const pick = this.pick.value;
    return pick?.finding === (this.finding.value?.id ?? null) ? pick.node : null;
  });

  chooseFinding(id: string | null): void {
    batch(() => {
      this.chosen.value = id;
      this.pick.value = null;
    });
  }

  chooseNode(node: number | null): void {
    const finding = this.finding.peek()?.id ?? null;
    batch(() => {
      // A finding that appears later must not take away what the user is inspecting.
      if (node !== null) this.chosen.value = finding;
      this.pick.value = node === null ? null : { node, finding };
    });
  }
}
