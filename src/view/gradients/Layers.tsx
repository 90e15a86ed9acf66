import { batch } from '@preact/signals';
import { useMemo, useRef, useState } from 'preact/hooks';
import {
  indexAt,
  layerNamedBy,
  layersOf,
  leafOf,
  matching,
  openAtFirst,
  pathsTo,
  sortedBy,
  treeOf,
  type Branch,
  type Layer,
} from '../../model/layers';
import type { TraceData } from '../../model/trace';
import { counted } from '../format';
import { useHost } from '../host';
import type { Axis } from './chart';
import { LayerTable, type Row } from './LayerTable';
import { Profile } from './Profile';
import { useViewState } from './state';

const PAGE = 120;

function rowsOf(branches: Branch[], isOpen: (key: string) => boolean, depth = 0): Row[] {
  return branches.flatMap((branch) => {
    const open = branch.children.length > 0 ? isOpen(branch.key) : undefined;
    return [{ branch, depth, open }, ...(open ? rowsOf(branch.children, isOpen, depth + 1) : [])];
  });
}

/** The layers as a tree or, once they are sorted or searched, as a list. */
export function Layers({ trace, axis }: { trace: TraceData; axis: Axis }) {
  const { history } = trace;
  const { steps, omitted_layers: omitted } = history;
  const state = useViewState();
  const finding = useHost().selection.finding.value;
  const section = useRef<HTMLElement>(null);
  const [limit, setLimit] = useState(PAGE);
  const layers = useMemo(() => layersOf(history), [history]);
  const tree = useMemo(() => treeOf(layers), [layers]);
  const leaves = useMemo(() => new Map(layers.map((each) => [each, leafOf(each)])), [layers]);
  const named = useMemo(() => layerNamedBy(finding, history)?.name, [finding, history]);
  const opened = useMemo(
    () => new Set([...openAtFirst(tree), ...pathsTo(named ?? '')]),
    [tree, named],
  );

  const step = axis.pointed ?? null;
  const [query, order] = [state.query.value.trim(), state.order.value];
  const found = useMemo(() => (query ? matching(layers, query) : layers), [layers, query]);
  const listed = order ? sortedBy(found, order.measure, step, order.sign) : found;
  const rows =
    order || query
      ? listed.map((each) => ({ branch: leaves.get(each) ?? leafOf(each), depth: 0 }))
      : rowsOf(tree, (key) => state.folds.value.get(key) ?? opened.has(key));
  const chosen = state.layer.value === undefined ? named : state.layer.value;
  const chosenAt = rows.findIndex(({ branch }) => branch.key === `layer ${chosen}`);
  const shown = rows.slice(0, order ? limit : Math.max(limit, chosenAt + 1));

  const reveal = ({ name }: Layer) => {
    batch(() => {
      const around = pathsTo(name).map((path) => [path, true] as const);
      state.folds.value = new Map([...state.folds.value, ...around]);
      state.query.value = '';
      state.order.value = null;
      state.layer.value = name;
    });
    requestAnimationFrame(() => {
      const row = section.current?.querySelector<HTMLElement>('[aria-selected="true"]');
      row?.nextElementSibling?.scrollIntoView({ block: 'nearest' });
      row?.focus();
    });
  };
  const at = Math.max(indexAt(steps, step), 0);

  return (
    <section ref={section} class="gv-figure gv-layers" aria-label="Layers">
      <div class="gv-layers-bar">
        <b>{counted(layers.length, 'layer')}</b>
        {steps.length > 1 && (
          <input
            type="range"
            aria-label="Step"
            aria-valuetext={`step ${steps[at]}`}
            max={steps.length - 1}
            value={at}
            onInput={({ currentTarget: { valueAsNumber: index } }) =>
              (state.pinned.value = index === steps.length - 1 ? null : (steps[index] ?? null))
            }
          />
        )}
        <span class="gv-muted">at step {steps[at]}</span>
      </div>
      <Profile layers={layers} step={step} chosen={chosen} onChoose={reveal} />
      <div class="gv-layers-bar">
        <input
          type="search"
          aria-label="Find a layer"
          placeholder="Find a layer"
          value={state.query.value}
          onInput={(event) => (state.query.value = event.currentTarget.value)}
        />
        <span class="gv-muted" aria-live="polite">
          {query && `${found.length} found`}
        </span>
        {order && (
          <button type="button" class="gv-link" onClick={() => (state.order.value = null)}>
            Model order
          </button>
        )}
      </div>
      <LayerTable rows={shown} layers={layers} chosen={chosen} trace={trace} axis={axis} />
      {shown.length < rows.length && (
        <button type="button" class="gv-button" onClick={() => setLimit(shown.length + 5 * PAGE)}>
          Show more ({counted(rows.length - shown.length, 'row')} left)
        </button>
      )}
      {omitted > 0 && (
        <p class="gv-muted">{counted(omitted, 'more layer')} did not fit in the trace.</p>
      )}
    </section>
  );
}
