import { select } from 'd3-selection';
import { zoom, zoomIdentity, zoomTransform, type D3ZoomEvent } from 'd3-zoom';
import type { RefObject } from 'preact';
import { useLayoutEffect, useMemo } from 'preact/hooks';
import type { Size } from '../useSize';
import type { Rect } from './layout/drawing';

export const MARGIN = 12;
/** Below this, text is too small to read: the first view shows a part instead of everything. */
export const READABLE_SCALE = 0.72;
const LARGEST_FITTED_SCALE = 1.15;

export function fittedScale(content: Size, viewport: Size): number {
  return Math.min(
    (viewport.width - 2 * MARGIN) / content.width,
    (viewport.height - 2 * MARGIN) / content.height,
    LARGEST_FITTED_SCALE,
  );
}

/** Centres `focus` along one axis, but never leaves a gap at the content's edge. */
function offset(viewport: number, content: number, focus: number): number {
  if (content <= viewport - 2 * MARGIN + 1) return (viewport - content) / 2;
  return Math.min(MARGIN, Math.max(viewport - MARGIN - content, viewport / 2 - focus));
}

class Camera {
  /** Once the user has panned or zoomed, new data no longer moves the view. */
  steered = false;
  readonly behaviour = zoom<SVGSVGElement, unknown>().scaleExtent([0.02, 4]);

  constructor(private readonly svg: RefObject<SVGSVGElement>) {}

  fit(content: Size): void {
    this.steered = true;
    this.frame(content, null, 0);
  }

  /** Shows all of the content if it stays readable, else the surroundings of `focus`. */
  frame(content: Size, focus: Rect | null, smallest = READABLE_SCALE): void {
    const svg = this.svg.current;
    if (!svg?.clientWidth) return;
    const { clientWidth: width, clientHeight: height } = svg;
    const k = Math.max(fittedScale(content, { width, height }), smallest, 0.02);
    const centreX = focus ? focus.x + focus.width / 2 : content.width / 2;
    const centreY = focus ? focus.y + Math.min(focus.height / 2, height / 3 / k) : 0;
    const x = offset(width, content.width * k, centreX * k);
    // In a tall output, a small graph in the middle would be below the fold.
    const y = Math.min(offset(height, content.height * k, centreY * k), 2 * MARGIN);
    this.behaviour.transform(select(svg), zoomIdentity.translate(x, y).scale(k));
  }

  /** Pans no further than it takes to show `rect`, or its top left where it is too large. */
  bringIntoView(rect: Rect): void {
    const svg = this.svg.current;
    if (!svg?.clientWidth) return;
    const { k, x, y } = zoomTransform(svg);
    const shift = (start: number, length: number, room: number) =>
      Math.max(MARGIN - start, Math.min(0, room - MARGIN - start - length));
    this.panBy(
      shift(x + rect.x * k, rect.width * k, svg.clientWidth),
      shift(y + rect.y * k, rect.height * k, svg.clientHeight),
    );
  }

  panBy(dx: number, dy: number): void {
    const svg = this.svg.current;
    if (!svg) return;
    const { k } = zoomTransform(svg);
    this.behaviour.translateBy(select(svg), dx / k, dy / k);
  }

  zoomBy(factor: number): void {
    this.steered = true;
    if (this.svg.current) this.behaviour.scaleBy(select(this.svg.current), factor);
  }
}

/** Pan and zoom for the first group in `svg`. A plain wheel pans, or is left to the page. */
export function useCamera(svg: RefObject<SVGSVGElement>, wheelPans: boolean): Camera {
  const camera = useMemo(() => new Camera(svg), [svg]);
  useLayoutEffect(() => {
    const element = svg.current;
    if (!element) return;
    const isZoomGesture = (event: MouseEvent) => event.ctrlKey || event.metaKey;
    camera.behaviour
      .filter((event: MouseEvent) =>
        event.type === 'wheel' ? isZoomGesture(event) : !event.button,
      )
      .wheelDelta(
        ({ deltaY }: WheelEvent) => -Math.sign(deltaY) * Math.min(Math.abs(deltaY) / 50, 0.3),
      )
      .clickDistance(4)
      .on('zoom', ({ transform, sourceEvent }: D3ZoomEvent<SVGSVGElement, unknown>) => {
        if (sourceEvent) camera.steered = true;
        element.querySelector('.gv-stage')?.setAttribute('transform', transform.toString());
      });
    select(element)
      .call(camera.behaviour)
      .on('dblclick.zoom', null)
      .on(
        'wheel.pan',
        (event: WheelEvent) => {
          if (!wheelPans || isZoomGesture(event)) return;
          event.preventDefault();
          camera.steered = true;
          camera.panBy(-event.deltaX, -event.deltaY);
        },
        { passive: false },
      );
  }, [svg, camera, wheelPans]);
  return camera;
}
