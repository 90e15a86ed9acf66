import type { ComponentChildren, FunctionComponent } from 'preact';
import { useEffect, useErrorBoundary, useRef, useState } from 'preact/hooks';
import { VIEWS, type View } from '../model/selection';
import type { TraceData } from '../model/trace';
import { hasEvidence } from '../model/verdict';
import { ComparisonView } from './compare/ComparisonView';
import { FindingsView } from './findings/FindingsView';
import { FocusPicker } from './FocusPicker';
import { GradientsView } from './gradients/GradientsView';
import { GraphView } from './graph/GraphView';
import { HostContext, useHost, type Host } from './host';
import { MemoryView } from './memory/MemoryView';
import { NonfiniteView } from './nonfinite/NonfiniteView';
import { Alert } from './parts/Message';
import { StatusBar } from './StatusBar';
import { Tabs, VIEW_NAMES } from './Tabs';
import { Unchecked } from './Unchecked';
import { useSize } from './useSize';
import { VersionsView } from './versions/VersionsView';

const TWO_COLUMNS_FROM = 780;

const COMPONENTS: Record<View, FunctionComponent<{ trace: TraceData }>> = {
  findings: FindingsView,
  graph: GraphView,
  versions: VersionsView,
  nonfinite: NonfiniteView,
  gradients: GradientsView,
  memory: MemoryView,
};

/** The findings are beside the other views, above them, or in a narrow panel one tab among them. */
type Arrangement = 'columns' | 'stacked' | 'tabbed';

export function Workbench({ host }: { host: Host }) {
  const root = useRef<HTMLElement>(null);
  const { width } = useSize(root);
  const trace = host.feed.trace.value;
  const problem = host.feed.problem.value;
  const narrow = host.fit === 'panel' ? 'tabbed' : 'stacked';
  const arrangement = width >= TWO_COLUMNS_FROM ? 'columns' : narrow;
  return (
    <HostContext.Provider value={host}>
      <section
        ref={root}
        class={`gv-root gv-workbench gv-${host.fit} gv-${arrangement}`}
        aria-label="Gradient trace"
      >
        {trace && <StatusBar trace={trace} />}
        {problem && <Alert text={problem} />}
        {trace && <Unchecked trace={trace} />}
        {trace &&
          (trace.comparison ? (
            <Guarded>
              <ComparisonView comparison={trace.comparison} />
            </Guarded>
          ) : host.fit === 'panel' || hasEvidence(trace) ? (
            <Views trace={trace} arrangement={arrangement} />
          ) : (
            // Empty views would only push the cell's traceback out of sight.
            <div class="gv-brief">
              <Guarded>
                <FindingsView trace={trace} brief />
              </Guarded>
            </div>
          ))}
      </section>
    </HostContext.Provider>
  );
}

function Views({ trace, arrangement }: { trace: TraceData; arrangement: Arrangement }) {
  const { view } = useHost();
  // Several bundles can share a page, so a counter would not be unique.
  const [id] = useState(() => `gv-${Math.random().toString(36).slice(2)}`);
  const [visited] = useState(() => new Set<View>());
  const tabbed = arrangement === 'tabbed';
  const views = tabbed ? VIEWS : VIEWS.filter((each) => each !== 'findings');
  const first = trace.memory?.ran_out ? 'memory' : 'graph';
  const current = !tabbed && view.value === 'findings' ? first : view.value;
  visited.add(current);
  return (
    <div class="gv-body">
      {!tabbed && (
        <div class="gv-diagnosis">
          <Guarded>
            <FindingsView trace={trace} />
          </Guarded>
        </div>
      )}
      <div class="gv-evidence">
        <Tabs id={id} views={views} current={current} onChoose={(next) => (view.value = next)} />
        {tabbed && current !== 'findings' && <FocusPicker findings={trace.findings} />}
        {views.map((each) => {
          const Component = COMPONENTS[each];
          // The graph stays mounted so that its zoom and folding outlive a change of tab.
          const mounted = each === current || (each === 'graph' && visited.has(each));
          return (
            <div
              key={each}
              id={`${id}-${each}`}
              class={`gv-view gv-view-${each}`}
              role="tabpanel"
              aria-label={VIEW_NAMES[each]}
              hidden={each !== current}
            >
              {mounted && (
                <Guarded>
                  <Component trace={trace} />
                </Guarded>
              )}
            </div>
          );
        })}
      </div>
    </div>
  );
}

/** Data that fits the schema can still make no sense; that must cost one view only. */
function Guarded({ children }: { children: ComponentChildren }) {
  const [error, retry] = useErrorBoundary() as [unknown, () => void];
  const trace = useHost().feed.trace.value;
  useEffect(() => {
    if (error) retry();
    // eslint-disable-next-line hooks/exhaustive-deps -- only new data is worth another try
  }, [trace]);
  if (!error) return <>{children}</>;
  const reason = error instanceof Error ? error.message : 'unknown error';
  return <Alert text={`This view could not draw the trace: ${reason}`} />;
}
