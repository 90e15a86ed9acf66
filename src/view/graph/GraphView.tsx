import { useMemo, useRef, useState } from 'preact/hooks';
import type { Finding, Graph, TraceData } from '../../model/trace';
import { download } from '../download';
import { counted } from '../format';
import { useHost } from '../host';
import { Alert, Empty } from '../parts/Message';
import { Canvas } from './Canvas';
import { exportDot, exportSvg } from './export';
import { planFor } from './layout/drawing';
import { prepareGraphviz } from './layout/runner';
import { useDrawing } from './layout/useDrawing';
import { Legend } from './Legend';
import { NodeDetails } from './NodeDetails';
import { Search } from './Search';
import { useExploration } from './useExploration';

export function GraphView({ trace }: { trace: TraceData }) {
  const { selection } = useHost();
  void prepareGraphviz();
  const graph = selection.graph.value;
  const finding = selection.finding.value?.graph ? selection.finding.value : null;
  if (!graph || graph.nodes.length === 0) {
    return (
      <Empty title={trace.status === 'running' ? 'No graph yet' : 'No graph'}>
        The graph appears once the traced code has called backward.
      </Empty>
    );
  }
  return <Explorer key={finding?.id ?? null} graph={graph} finding={finding} />;
}

function Explorer({ graph, finding }: { graph: Graph; finding: Finding | null }) {
  const { selection } = useHost();
  const svg = useRef<SVGSVGElement>(null);
  const [legend, setLegend] = useState(false);
  const exploration = useExploration(graph, finding);
  const { scene, whole } = exploration;
  const plan = useMemo(() => planFor(scene, graph, finding), [scene, graph, finding]);
  const { drawing, busy, error } = useDrawing(plan);
  const node = graph.nodes.find(({ id }) => id === selection.node.value);

  const saveSvg = () => {
    if (svg.current && drawing) {
      download('gradviz-graph.svg', 'image/svg+xml', exportSvg(svg.current, drawing));
    }
  };
  const saveDot = () => download('gradviz-graph.dot', 'text/vnd.graphviz', exportDot(scene, plan));
  return (
    <div class="gv-graph">
      <div class="gv-toolbar">
        {exploration.hasCause && (
          <div class="gv-segments" role="group" aria-label="Extent">
            <button
              type="button"
              aria-pressed={!whole}
              onClick={() => exploration.showWhole(false)}
            >
              Cause
            </button>
            <button type="button" aria-pressed={whole} onClick={() => exploration.showWhole(true)}>
              Whole graph
            </button>
          </div>
        )}
        <Search graph={graph} />
      </div>
      {error && <Alert text={`Graphviz could not lay out this graph: ${error}`} />}
      {scene.limited && (
        <p class="gv-notice" role="note">
          The view is at its size limit, so some parts stay folded. Fold others to make room.
        </p>
      )}
      {whole && graph.omitted > 0 && (
        <p class="gv-notice" role="note">
          {counted(graph.omitted, 'node')} did not fit in the trace.
        </p>
      )}
      {drawing ? (
        <Canvas
          key={whole}
          svg={svg}
          drawing={drawing}
          busy={busy}
          culprit={finding?.culprit_node ?? null}
          anchor={exploration.anchor}
          onToggle={exploration.toggle}
          onReveal={exploration.reveal}
        />
      ) : (
        <div class="gv-canvas gv-waiting">{!error && 'Laying out…'}</div>
      )}
      {node && <NodeDetails node={node} graph={graph} />}
      {legend && <Legend />}
      <div class="gv-graph-foot">
        <button
          type="button"
          class="gv-link"
          aria-expanded={legend}
          onClick={() => setLegend(!legend)}
        >
          Legend
        </button>
        {whole && (
          <label title="Also draw parameters, buffers and unnamed inputs">
            <input
              type="checkbox"
              checked={exploration.parameters}
              onChange={(event) => exploration.setParameters(event.currentTarget.checked)}
            />
            Parameters
          </label>
        )}
        <span class="gv-spacer" />
        <button type="button" class="gv-link" aria-label="Export as SVG" onClick={saveSvg}>
          SVG
        </button>
        <button type="button" class="gv-link" aria-label="Export as DOT" onClick={saveDot}>
          DOT
        </button>
      </div>
    </div>
  );
}
