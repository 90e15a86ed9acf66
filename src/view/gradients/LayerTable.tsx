import { Fragment } from 'preact';
import { useMemo, useState } from 'preact/hooks';
import {
  indexAt,
  MEASURES,
  OWN,
  readingAt,
  type Branch,
  type Layer,
  type Measure,
} from '../../model/layers';
import type { TraceData } from '../../model/trace';
import { TreeRow } from '../parts/TreeRow';
import type { Axis } from './chart';
import { LayerDetails } from './LayerDetails';
import { MEASURE_WORDS, readingText } from './readings';
import { Sparkline } from './Sparkline';
import { useViewState } from './state';

/** The share at which gradviz/kinds/dead_units.py takes notice. */
const MOSTLY_DEAD = 0.75;

/** `open` is undefined for a layer. */
export interface Row {
  branch: Branch;
  depth: number;
  open?: boolean;
}

interface Props {
  rows: Row[];
  layers: Layer[];
  chosen: string | null | undefined;
  trace: TraceData;
  axis: Axis;
}

export function LayerTable({ rows, layers, chosen, trace, axis }: Props) {
  const state = useViewState();
  const [focused, setFocused] = useState<string | null>(null);
  const step = axis.pointed ?? null;
  const columns = useMemo(
    () =>
      MEASURES.map((measure) => {
        const steps = new Set(layers.flatMap(({ series }) => series[measure].steps));
        return { measure, steps: [...steps].sort((a, b) => a - b) };
      }).filter(({ steps }) => steps.length > 0),
    [layers],
  );
  const stop = Math.max(
    rows.findIndex(({ branch }) => branch.key === focused),
    0,
  );

  const toggle = ({
    branch: {
      key,
      layers: [layer],
    },
    open,
  }: Row) => {
    if (open !== undefined) state.folds.value = new Map(state.folds.value).set(key, !open);
    else state.layer.value = layer?.name === chosen ? null : layer?.name;
  };

  return (
    <div
      class="gv-tree"
      role="treegrid"
      aria-label="Layers"
      style={{ '--gv-columns': columns.length }}
    >
      <div class="gv-tree-head" role="row">
        <span role="columnheader">Layer</span>
        {columns.map(({ measure, steps }) => (
          <Header measure={measure} step={steps[indexAt(steps, step)]} />
        ))}
      </div>
      {rows.map((row, at) => {
        const { key, label, layers: inside } = row.branch;
        const layer = row.open === undefined ? inside[0] : undefined;
        const isChosen = layer !== undefined && layer.name === chosen;
        return (
          <Fragment key={key}>
            <TreeRow
              rows={rows}
              at={at}
              isStop={at === stop}
              isChosen={layer && isChosen}
              onFocus={() => setFocused(key)}
              onPress={() => toggle(row)}
            >
              <span role="rowheader" title={layer?.name ?? key}>
                <code class={label === OWN ? 'gv-muted' : undefined}>
                  <bdi>{label}</bdi>
                </code>
                {!layer && <small title="Layers in it"> {inside.length}</small>}
              </span>
              {columns.map(({ measure }) => (
                <span role="gridcell">
                  {!row.open && <Value layers={inside} measure={measure} step={step} />}
                  {!row.open && <Sparkline layers={inside} measure={measure} span={axis.span} />}
                </span>
              ))}
            </TreeRow>
            {isChosen && (
              <div role="row">
                <div role="gridcell" aria-colspan={columns.length + 1}>
                  <LayerDetails layer={layer} trace={trace} axis={axis} />
                </div>
              </div>
            )}
          </Fragment>
        );
      })}
    </div>
  );
}

/** A press sorts with the worrying end first, the next the other way, and the third not at all. */
function Header({ measure, step }: { measure: Measure; step: number | undefined }) {
  const { order } = useViewState();
  const { name, meaning } = MEASURE_WORDS[measure];
  const sign = order.value?.measure === measure ? order.value.sign : 0;
  const first = measure === 'gradient_norm' || measure === 'update_ratio' ? 1 : -1;
  const next = sign === -first ? null : { measure, sign: -sign || first };
  return (
    <span role="columnheader" aria-sort={sign > 0 ? 'ascending' : sign ? 'descending' : undefined}>
      <button
        type="button"
        title={`${meaning}. Press to sort.`}
        onClick={() => (order.value = next)}
      >
        <b>{name}</b> <small>{step === undefined ? 'not yet' : `step ${step}`}</small>
      </button>
    </span>
  );
}

/** A layer's reading, or the range of a module's. A sum or a mean would hide the one that is wrong. */
function Value(props: { layers: Layer[]; measure: Measure; step: number | null }) {
  const { layers, measure, step } = props;
  const readings = layers.map(({ series }) => readingAt(series[measure], step));
  const numbers = readings.filter((each) => typeof each === 'number').sort((a, b) => a - b);
  if (readings.includes('nonfinite')) return <span class="gv-bad">NaN/Inf</span>;
  const ends = [...(readings.includes(null) ? [null] : []), ...numbers];
  const digits = layers.length > 1 ? 2 : 3;
  const [low, high] = [ends[0], ends.at(-1)].map((each) => readingText(each, measure, digits));
  const isAlarming = measure === 'dead_share' ? (ends.at(-1) ?? 0) >= MOSTLY_DEAD : ends[0] === 0;
  return (
    <span class={isAlarming ? 'gv-alarming' : numbers.length > 0 ? undefined : 'gv-muted'}>
      {low === high ? (
        low
      ) : (
        <span class="gv-range">
          <span>
            {low} <span class="gv-muted">…</span>
          </span>{' '}
          <span>{high}</span>
        </span>
      )}
    </span>
  );
}
