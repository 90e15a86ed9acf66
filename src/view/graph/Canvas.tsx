import type { RefObject } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import { useHost } from '../host';
import { IconButton } from '../parts/Icon';
import { useSize } from '../useSize';
import { progressOf } from './captions';
import type { Drawing } from './layout/drawing';
import type { Group } from './scene/outline';
import { BoxShape, LinkShape, RegionShape, RegionTitle } from './shapes';
import { fittedScale, MARGIN, READABLE_SCALE, useCamera } from './useCamera';

const ZOOM_STEP = 1.3;
const INLINE_HEIGHT = { least: 220, aboveDetails: 340, usual: 520, stretched: 600, whole: 760 };

/** What the user last pointed at. A new object asks the canvas to bring it into view. */
export type Anchor = { node: number } | { group: string } | null;

interface Props {
  svg: RefObject<SVGSVGElement>;
  drawing: Drawing;
  busy: boolean;
  culprit: number | null;
  anchor: Anchor;
  onToggle: (group: Group, open: boolean) => void;
  onReveal: (nodes: number[]) => void;
}

/** In an output the canvas grows to show a graph whole, and makes room for a node's details. */
function inlineHeights(drawing: Drawing, width: number, hasDetails: boolean) {
  const { least, aboveDetails, usual, stretched, whole } = INLINE_HEIGHT;
  const heightAt = (scale: number) => Math.ceil(drawing.height * scale) + 2 * MARGIN;
  const scale = Math.min(fittedScale(drawing, { width: width || Infinity, height: Infinity }), 1);
  const readable = heightAt(READABLE_SCALE);
  const needed = Math.max(
    Math.min(heightAt(scale), usual),
    readable <= whole ? readable : 0,
    least,
  );
  const most = hasDetails ? aboveDetails : Math.max(needed, stretched);
  return { minHeight: `${Math.min(needed, most)}px`, maxHeight: `${most}px` };
}

export function Canvas({ svg, drawing, busy, culprit, anchor, onToggle, onReveal }: Props) {
  const { selection, fit } = useHost();
  const viewport = useSize(svg);
  const camera = useCamera(svg, fit === 'panel');
  const followed = useRef<Anchor>(null);
  const { boxes, regions, links } = drawing;
  const holding = (node: number | null) =>
    boxes.find((box) => box.nodes.some(({ id }) => id === node));
  const [culpritBox, selectedBox] = [holding(culprit), holding(selection.node.value)];
  const centre = boxes.find((box) => progressOf(box) === 'failed') ?? culpritBox;
  const anchored =
    anchor &&
    ('node' in anchor
      ? holding(anchor.node)
      : [...boxes, ...regions].find(({ id }) => id === anchor.group));

  useLayoutEffect(() => {
    if (busy || viewport.width === 0) return;
    const isNew = followed.current !== anchor;
    followed.current = anchor;
    if (!camera.steered) camera.frame(drawing, (anchored ?? centre)?.rect ?? null);
    else if (isNew && anchored) camera.bringIntoView(anchored.rect);
    // Folding replaces the element that had the focus.
    if (isNew && anchored && document.activeElement === document.body) {
      const items = svg.current?.querySelectorAll<SVGElement>('[data-id]') ?? [];
      [...items].find(({ dataset }) => dataset.id === anchored.id)?.focus({ preventScroll: true });
    }
  }, [drawing, busy, viewport, camera, anchor, anchored, centre, svg]);

  const moveFocus = (by: number) => {
    const top = (item: Element) => item.getBoundingClientRect().top;
    const items = [...(svg.current?.querySelectorAll<SVGElement>('[data-id]') ?? [])];
    items.sort((a, b) => top(a) - top(b));
    const next = items[items.findIndex((item) => item.matches(':focus')) + by];
    next?.focus({ preventScroll: true });
    const rect = [...boxes, ...regions].find(({ id }) => id === next?.dataset.id)?.rect;
    if (rect) camera.bringIntoView(rect);
  };
  const keys: Record<string, () => void> = {
    ArrowDown: () => moveFocus(1),
    ArrowRight: () => moveFocus(1),
    ArrowUp: () => moveFocus(-1),
    ArrowLeft: () => moveFocus(-1),
    '+': () => camera.zoomBy(ZOOM_STEP),
    '=': () => camera.zoomBy(ZOOM_STEP),
    '-': () => camera.zoomBy(1 / ZOOM_STEP),
    '0': () => camera.fit(drawing),
    Escape: () => selection.chooseNode(null),
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const action = keys[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === 'Escape' && selection.node.peek() === null) return;
    event.preventDefault();
    action();
  };

  const style =
    fit === 'inline'
      ? inlineHeights(drawing, viewport.width, selection.node.value !== null)
      : undefined;
  const tabStop = selectedBox ?? culpritBox ?? boxes[0];
  return (
    <div class="gv-canvas" style={style}>
      <svg
        ref={svg}
        role="group"
        aria-label="Computation graph"
        aria-busy={busy}
        onKeyDown={onKeyDown}
      >
        <g class="gv-stage">
          {regions.map((region) => (
            <RegionShape key={region.id} region={region} />
          ))}
          {links.map((link) => (
            <LinkShape
              key={`${link.source} ${link.target}`}
              link={link}
              onReveal={() => onReveal(link.skipped)}
            />
          ))}
          {regions.map((region) => (
            <RegionTitle
              key={region.id}
              region={region}
              links={links}
              onFold={() => region.group && onToggle(region.group, false)}
            />
          ))}
          {boxes.map((box) => (
            <BoxShape
              key={box.id}
              box={box}
              selected={box === selectedBox}
              stop={box === tabStop}
              onPress={() => {
                if (box.group) onToggle(box.group, true);
                else selection.chooseNode(box === selectedBox ? null : (box.nodes[0]?.id ?? null));
              }}
            />
          ))}
        </g>
      </svg>
      <div class="gv-zoom" role="toolbar" aria-label="Zoom">
        <IconButton icon="plus" label="Zoom in" onClick={() => camera.zoomBy(ZOOM_STEP)} />
        <IconButton icon="minus" label="Zoom out" onClick={() => camera.zoomBy(1 / ZOOM_STEP)} />
        <IconButton icon="fit" label="Fit to view" onClick={() => camera.fit(drawing)} />
      </div>
    </div>
  );
}
