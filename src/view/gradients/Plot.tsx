import { useLayoutEffect, useRef } from 'preact/hooks';
import uPlot from 'uplot';
import { useSize } from '../useSize';
import { useThemeChanges } from '../useThemeChanges';
import { dataFor, MARGINS, optionsFor, stepRange, type Chart } from './chart';

/** Lines over steps. It is drawn again when `lines`, `span` or `marks` is a new array. */
export function Plot(props: Chart & { label: string; height?: number }) {
  const holder = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | null>(null);
  const latest = useRef(props);
  latest.current = props;
  // The last visible width, since JupyterLab hides everything while it changes the theme.
  const { width } = useSize(holder);
  const theme = useThemeChanges();
  const { lines, scale, span, marks, pointed, onPoint, onPin, label, height = 100 } = props;
  const styles = lines.map(({ tone, dashed }) => `${tone} ${dashed}`).join();

  useLayoutEffect(() => {
    if (!holder.current || width === 0) return;
    const options = { ...optionsFor(holder.current, latest), width, height };
    const made = new uPlot(options, dataFor(latest.current), holder.current);
    plot.current = made;
    return () => made.destroy();
  }, [width, height, theme, scale, styles]);

  useLayoutEffect(() => plot.current?.setData(dataFor(latest.current)), [lines, marks, span]);

  const [low, high] = stepRange(span);
  const perStep = (width - MARGINS.left - MARGINS.right) / (high - low);
  const nearest = ({ clientX }: MouseEvent) => {
    const left = (holder.current?.getBoundingClientRect().left ?? 0) + MARGINS.left;
    const off = (step: number) => Math.abs(step - low - (clientX - left) / perStep);
    const steps = lines.flatMap((line) => line.steps);
    return steps.reduce((best, step) => (off(step) < off(best) ? step : best), steps[0] ?? 0);
  };

  return (
    <div
      class="gv-plot"
      role="img"
      aria-label={label}
      onPointerMove={(event) => onPoint?.(nearest(event))}
      onPointerLeave={() => onPoint?.(null)}
      onClick={(event) => onPin?.(nearest(event))}
    >
      <div ref={holder} style={{ height: `${height}px` }} />
      {typeof pointed === 'number' && (
        <span
          class="gv-plot-cursor"
          style={{
            left: `${MARGINS.left + (pointed - low) * perStep}px`,
            insetBlock: `${MARGINS.top}px ${MARGINS.bottom}px`,
          }}
        />
      )}
    </div>
  );
}
