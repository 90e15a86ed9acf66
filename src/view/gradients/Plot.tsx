import { useLayoutEffect, useRef } from 'preact/hooks';
import uPlot from 'uplot';
import { useSize } from '../useSize';
import { useThemeChanges } from '../useThemeChanges';
import { dataFor, HEIGHT, optionsFor, type Chart } from './chart';

export function Plot(props: Chart & { label: string }) {
  const holder = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | null>(null);
  const latest = useRef(props);
  latest.current = props;
  const { width } = useSize(holder);
  const theme = useThemeChanges();
  const { steps, main, others, scale, span, marked, label } = props;

  useLayoutEffect(() => {
    if (!holder.current || width === 0) return;
    const made = new uPlot(
      optionsFor(holder.current, latest),
      dataFor(latest.current),
      holder.current,
    );
    plot.current = made;
    return () => made.destroy();
  }, [width, theme, scale, others?.length]);
  useLayoutEffect(
    () => plot.current?.setData(dataFor(latest.current)),
    [steps, main, others, marked, span],
  );

  return (
    <div
      ref={holder}
      class="gv-plot"
      style={{ height: `${HEIGHT}px` }}
      role="img"
      aria-label={label}
    />
  );
}
