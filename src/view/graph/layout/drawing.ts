// Graphviz gets sizes only and gives positions back. The text is drawn by the view, as text.
import type { Finding, Graph } from '../../../model/trace';
import { shorten } from '../../format';
import type { Size } from '../../useSize';
import { boxCaption, linkCaption, type Line } from '../captions';
import { isLeaf } from '../scene/outline';
import type { Box, Link, Region, Scene } from '../scene/scene';
import { toDot } from './dot';
import { measure } from './measure';

const POINTS_PER_INCH = 72;

export interface Point {
  x: number;
  y: number;
}
export type Rect = Point & Size;

interface Captioned {
  lines: Line[];
  size: Size;
}

/** A scene with its captions measured, and the DOT that lays it out. */
export interface Plan {
  boxes: (Box & Captioned)[];
  regions: (Region & Captioned)[];
  links: (Link & Captioned)[];
  dot: string;
}

export interface Drawing extends Size {
  boxes: (Box & Captioned & { rect: Rect })[];
  regions: (Region & Captioned & { rect: Rect })[];
  links: (Link & Captioned & { curve: Point[]; tip: Point | null; label: Point | null })[];
}

interface GraphvizJson {
  bb: string;
  objects?: { name: string; pos?: string; bb?: string }[];
  edges?: { id: string; pos?: string; lp?: string }[];
}

const captioned = (lines: Line[]): Captioned => ({ lines, size: measure(lines) });

/** Where a region's title starts: at the left, unless only the right is clear of links. */
export function titleStart(
  { rect, size }: Drawing['regions'][number],
  links: Drawing['links'],
): number {
  const level = rect.y + 10;
  const crossings = links.flatMap(({ curve, tip }) =>
    curve.flatMap((from, index) => {
      const to = curve[index + 1] ?? tip;
      if (!to || from.y < level === to.y < level) return [];
      return from.x + ((to.x - from.x) * (level - from.y)) / (to.y - from.y);
    }),
  );
  const isClear = (start: number) =>
    crossings.every((x) => x < start - 6 || x > start + size.width + 6);
  const [left, right] = [rect.x + 6, rect.x + rect.width - 6 - size.width];
  return isClear(left) || !isClear(right) ? left : right;
}

const spacer = ({ width, height }: Size) =>
  `label=<<table border="0" cellpadding="0" cellspacing="0" fixedsize="true" width="${width}" height="${height}"><tr><td></td></tr></table>>`;

export function planFor(scene: Scene, graph: Graph, finding: Finding | null): Plan {
  const boxes = scene.boxes.map((box) => {
    const { lines, size } = captioned(boxCaption(box, graph, finding));
    const padding = box.nodes.some(isLeaf) ? 34 : 22;
    return {
      ...box,
      lines,
      size: { width: Math.max(size.width + padding, 56), height: size.height + 12 },
    };
  });
  const regions = scene.regions.map((region) => {
    const text = (region.group ? '▾ ' : '') + shorten(region.title, 32);
    return { ...region, ...captioned([{ text, style: 'region' }]) };
  });
  const links = scene.links.map((link) => ({ ...link, ...captioned(linkCaption(link)) }));
  const dot = toDot(scene, {
    preamble:
      'graph [nodesep=0.16 ranksep=0.2 newrank=true labeljust=l]\n' +
      'node [shape=box fixedsize=true label=""]\nedge [arrowsize=0.6]',
    box: (index) => {
      const { width = 0, height = 0 } = boxes[index]?.size ?? {};
      return `width=${width / POINTS_PER_INCH} height=${height / POINTS_PER_INCH}`;
    },
    // Rounded up, so that "Step 18" becoming "Step 19" needs no new layout.
    region: (index) =>
      `margin=7 ${spacer({ width: Math.ceil((regions[index]?.size.width ?? 0) / 16) * 16, height: 10 })}`,
    link: (index) => {
      const { width = 0, height = 0 } = links[index]?.size ?? {};
      return `id=${index} ${spacer({ width: width + 8, height: Math.max(height, 8) })}`;
    },
  });
  return { boxes, regions, links, dot };
}

export function drawingOf(plan: Plan, json: string): Drawing {
  const layout = JSON.parse(json) as GraphvizJson;
  const numbers = (text = '') => text.split(',').map(Number);
  const [, , width = 0, height = 0] = numbers(layout.bb);
  const point = (text?: string): Point => {
    const [x = 0, y = 0] = numbers(text);
    return { x, y: height - y };
  };
  const objects = new Map(layout.objects?.map((object) => [object.name, object]));
  const edges = new Map(layout.edges?.map((edge) => [Number(edge.id), edge]));
  return {
    width,
    height,
    boxes: plan.boxes.map((box, index) => {
      const { x, y } = point(objects.get(`b${index}`)?.pos);
      return {
        ...box,
        rect: { x: x - box.size.width / 2, y: y - box.size.height / 2, ...box.size },
      };
    }),
    regions: plan.regions.map((region, index) => {
      const [left = 0, bottom = 0, right = 0, top = 0] = numbers(
        objects.get(`cluster${index}`)?.bb,
      );
      return {
        ...region,
        rect: { x: left, y: height - top, width: right - left, height: top - bottom },
      };
    }),
    links: plan.links.map((link, index) => {
      const { pos = '', lp } = edges.get(index) ?? {};
      const words = pos.split(/\s+/).filter(Boolean);
      const tip = words.find((word) => word.startsWith('e,'));
      return {
        ...link,
        curve: words.filter((word) => !/^[es],/.test(word)).map(point),
        tip: tip ? point(tip.slice(2)) : null,
        label: lp ? point(lp) : null,
      };
    }),
  };
}
