// The SVG for one box, region or link.
import { counted } from '../format';
import { progressOf, PROGRESS_WORDS, type Line } from './captions';
import { titleStart, type Drawing, type Point } from './layout/drawing';
import { FONTS, LINE_HEIGHT } from './layout/measure';
import { isLeaf } from './scene/outline';

/** What makes an SVG group behave as a button. `stop` marks the graph's one tab stop. */
function pressable(id: string, label: string, stop: boolean, onPress: () => void) {
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== 'Enter' && event.key !== ' ') return;
    if (event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    onPress();
  };
  const attributes = { 'data-id': id, 'aria-label': label, tabindex: stop ? 0 : -1 };
  return { ...attributes, role: 'button' as const, onClick: onPress, onKeyDown };
}

function Caption({ lines, x, y }: Point & { lines: Line[] }) {
  const top = y - (lines.length * LINE_HEIGHT) / 2;
  return (
    <>
      {lines.map(({ text, style }, index) => (
        <text
          class={`gv-text-${style}`}
          style={{ font: FONTS[style] }}
          x={x}
          y={top + (index + 0.76) * LINE_HEIGHT}
        >
          {text}
        </text>
      ))}
    </>
  );
}

interface BoxProps {
  box: Drawing['boxes'][number];
  selected: boolean;
  stop: boolean;
  onPress: () => void;
}

export function BoxShape({ box, selected, stop, onPress }: BoxProps) {
  const { rect, lines, group, nodes } = box;
  const { width, height } = rect;
  const [node] = nodes;
  const progress = progressOf(box);
  const radius = node && isLeaf(node) ? Math.min(height / 2, 20) : 4;
  const saves = !group && nodes.some(({ saved }) => saved.length > 0);
  const culprit = lines.some(({ style }) => style === 'flag');
  const label = [
    ...lines.filter(({ style }) => style !== 'flag').map(({ text }) => text.replace(/^[▸✕✂] /, '')),
    progress !== 'failed' && progress !== 'freed' && PROGRESS_WORDS[progress],
    culprit && 'cause',
  ]
    .filter(Boolean)
    .join(', ');
  return (
    <g
      class={`gv-box gv-box-${progress}`}
      data-culprit={culprit || undefined}
      data-alarm={lines.some(({ style }) => style === 'alarm') || undefined}
      transform={`translate(${rect.x} ${rect.y})`}
      aria-expanded={group ? false : undefined}
      aria-pressed={group ? undefined : selected}
      {...pressable(box.id, label, stop, onPress)}
    >
      <title>
        {[group ? group.title : (node?.name ?? node?.module), label].filter(Boolean).join('\n')}
      </title>
      <rect class="gv-ring" x={-3} y={-3} width={width + 6} height={height + 6} rx={radius + 3} />
      {group && <rect class="gv-face" x={3} y={3} width={width} height={height} rx={radius} />}
      <rect class="gv-face" width={width} height={height} rx={radius} />
      {saves && <path class="gv-saves" d={`M${width - 10} 1h9v9z`} />}
      {progress === 'ran' && (
        <path
          class="gv-tick"
          d={`M${radius > 4 ? 8 : 3} ${height - (radius > 4 ? 12 : 6)}l2 2 3-4.5`}
        />
      )}
      {culprit && (
        <rect class="gv-flag" x={width / 2 - 24} y={height - 19.5} width={48} height={14} rx={7} />
      )}
      <Caption lines={lines} x={width / 2} y={height / 2} />
    </g>
  );
}

type PlacedRegion = Drawing['regions'][number];

export function RegionShape({ region: { rect, isStep, title } }: { region: PlacedRegion }) {
  return (
    <g class={isStep ? 'gv-region gv-region-step' : 'gv-region'} role="group" aria-label={title}>
      <rect class="gv-face" {...rect} rx={6} />
    </g>
  );
}

/** Apart from its region, so that it is drawn over the links that cross it. */
export function RegionTitle(props: {
  region: PlacedRegion;
  links: Drawing['links'];
  onFold: () => void;
}) {
  const { region, links, onFold } = props;
  const start = titleStart(region, links);
  const { rect, size, lines, group, id, title } = region;
  const fold = group ? { 'aria-expanded': true, ...pressable(id, title, false, onFold) } : {};
  return (
    <g {...fold}>
      <rect
        class="gv-ring"
        x={start - 4}
        y={rect.y + 2}
        width={size.width + 8}
        height={16}
        rx={3}
      />
      <Caption lines={lines} x={start + size.width / 2} y={rect.y + 10} />
    </g>
  );
}

function arrowhead(base: Point, tip: Point): string {
  const [dx, dy] = [(tip.x - base.x) / 2, (tip.y - base.y) / 2];
  return `M${tip.x} ${tip.y}L${base.x - dy} ${base.y + dx}L${base.x + dy} ${base.y - dx}z`;
}

export function LinkShape(props: { link: Drawing['links'][number]; onReveal: () => void }) {
  const { curve, tip, label, lines, size, carriers, detached, skipped, source, target } =
    props.link;
  const [start, ...rest] = curve;
  const end = curve.at(-1);
  if (!start || !end) return null;
  const kinds = [
    carriers.length > 0 && 'carrier',
    detached && 'detached',
    skipped.length > 0 && 'bridge',
  ];
  const name = `Show ${counted(skipped.length, 'hidden operation')}`;
  const reveal =
    skipped.length > 0 ? pressable(`${source} ${target}`, name, false, props.onReveal) : {};
  return (
    <g class={['gv-edge', ...kinds.flatMap((kind) => (kind ? `gv-edge-${kind}` : []))].join(' ')}>
      <path
        class="gv-wire"
        d={`M${start.x} ${start.y}C${rest.map(({ x, y }) => `${x} ${y}`).join(' ')}`}
      />
      {tip && <path class="gv-arrow" d={arrowhead(end, tip)} />}
      {label && lines.length > 0 && (
        <g {...reveal}>
          <rect
            class="gv-ring"
            x={label.x - size.width / 2 - 3}
            y={label.y - size.height / 2 - 2}
            width={size.width + 6}
            height={size.height + 4}
            rx={3}
          />
          <Caption lines={lines} {...label} />
        </g>
      )}
    </g>
  );
}
