import type { Size } from '../../useSize';
import type { Line } from '../captions';

const CODE = 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace';
const TEXT = 'system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif';

export const LINE_HEIGHT = 14;

/** Fixed here and not in CSS, because boxes are sized before they are drawn. */
export const FONTS: Record<Line['style'], string> = {
  title: `600 11.5px ${CODE}`,
  carrier: `600 11.5px ${CODE}`,
  detail: `11px ${TEXT}`,
  alarm: `600 11px ${TEXT}`,
  quote: `600 10.5px ${CODE}`,
  flag: `600 11px ${TEXT}`,
  region: `600 11px ${TEXT}`,
};

let context: CanvasRenderingContext2D | null | undefined;

function widthOf({ text, style }: Line): number {
  context ??= document.createElement('canvas').getContext('2d');
  if (!context) return text.length * 7;
  context.font = FONTS[style];
  return context.measureText(text).width;
}

export function measure(lines: readonly Line[]): Size {
  return {
    width: Math.ceil(Math.max(0, ...lines.map(widthOf))),
    height: lines.length * LINE_HEIGHT,
  };
}
