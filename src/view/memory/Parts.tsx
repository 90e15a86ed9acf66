import { useMemo, useState } from 'preact/hooks';
import { bytesOf, openAtFirst, shownOf, treeOf, type Part, type Use } from '../../model/memory';
import { placeName } from '../../model/places';
import type { MemoryRow, Place } from '../../model/trace';
import { formatBytes } from '../format';
import { PackageSource, PlaceLink, SourceLine } from '../parts/Source';
import { TreeRow } from '../parts/TreeRow';
import { Bar, inWords } from './Uses';

interface Props {
  by: 'module' | 'line';
  rows: MemoryRow[];
  places: Place[];
  only: Use | null;
}

/** The tree, and below it the line of the row that is chosen. */
export function Parts({ by, rows, places, only }: Props) {
  const [folds, setFolds] = useState<ReadonlyMap<number, boolean>>(new Map());
  const [chosenKey, choose] = useState<number | null>(null);
  const tree = useMemo(() => treeOf(rows, only), [rows, only]);
  const atFirst = useMemo(() => openAtFirst(by === 'line' ? [] : tree, only), [by, tree, only]);
  const isOpen = ({ key }: Part) => folds.get(key) ?? atFirst.has(key);
  const shown = shownOf(tree, isOpen).map((part) => ({
    ...part,
    open: part.children.length > 0 ? isOpen(part) : undefined,
  }));
  const chosen = shown.find(({ key }) => key === chosenKey);
  const heaviest = tree[0] ? bytesOf(tree[0].row, only) : 0;
  const placeOf = ({ row }: Part) => places[row.place ?? -1];

  return (
    <>
      <div class="gv-tree gv-parts" role="treegrid" aria-label={`Memory by ${by}`}>
        {shown.map((part, at) => (
          <TreeRow
            key={part.key}
            rows={shown}
            at={at}
            isStop={part === (chosen ?? shown[0])}
            isChosen={part === chosen}
            onFocus={() => choose(part.key)}
            onPress={() => setFolds(new Map(folds).set(part.key, !isOpen(part)))}
          >
            <Name part={part} place={placeOf(part)} by={by} />
            <span role="gridcell">
              <Bar row={part.row} only={only} whole={heaviest} />
            </span>
            <span role="gridcell">{formatBytes(bytesOf(part.row, only))}</span>
          </TreeRow>
        ))}
      </div>
      {chosen && <Details part={chosen} place={placeOf(chosen)} />}
    </>
  );
}

function Name({ part: { row, path }, place, by }: { part: Part; place?: Place; by: Props['by'] }) {
  if (!row.name && place) {
    const { inside } = place;
    const source = (inside ?? place).source.trim();
    const where = inside && `${inside.file.split('/').at(-1)}, line ${inside.line}`;
    return (
      <span role="rowheader" title={source}>
        <span class="gv-part-line">
          <code>{source}</code> <small>{where ?? placeName(place)}</small>
        </span>
      </span>
    );
  }
  return (
    <span role="rowheader" class={`gv-part-of-${by}`} title={path}>
      <code class={row.name.startsWith('(') ? 'gv-muted' : undefined}>
        <bdi>{row.name}</bdi>
      </code>
      <small>
        {row.repeats > 1 && ` ×${row.repeats}`} {row.kind}
      </small>
    </span>
  );
}

function Details({ part: { row, path }, place }: { part: Part; place?: Place }) {
  const each = formatBytes(bytesOf(row, null) / row.repeats);
  return (
    <section class="gv-part-details" aria-label="Row details">
      {path && <code class="gv-name">{path}</code>}
      <p class="gv-muted">
        {inWords(row)}
        {row.repeats > 1 && ` · ${row.repeats} alike, of ${each} each`}
      </p>
      {place && (
        <div>
          <PlaceLink place={place} />
          <SourceLine place={place} />
          <PackageSource place={place} />
        </div>
      )}
    </section>
  );
}
