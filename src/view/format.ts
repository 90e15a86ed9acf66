const WHOLE = new Intl.NumberFormat('en');

export function counted(count: number, noun: string): string {
  return `${WHOLE.format(count)} ${noun}${count === 1 ? '' : 's'}`;
}

export function formatNumber(value: number, digits = 3): string {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e5)) {
    return Number(value.toPrecision(digits - 1))
      .toExponential()
      .replace('e+', 'e');
  }
  return size >= 1000 ? WHOLE.format(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

/** As `rounded` in gradviz/analysis/words.py, since the two stand side by side. */
export function formatLoss(value: number | null): string {
  if (value === null) return 'NaN/Inf';
  const rounded = Number(value.toPrecision(3));
  const size = Math.abs(rounded);
  if (size >= 1 && size < 10) return rounded.toFixed(2);
  const isPlain = size === 0 || (size >= 1e-4 && size < 1000);
  return isPlain ? String(rounded) : rounded.toExponential().replace('e+', 'e');
}

export function formatShape(shape: readonly number[]): string {
  return shape.length === 0 ? 'scalar' : shape.length === 1 ? `[${shape[0]}]` : shape.join('×');
}

export function formatBytes(bytes: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 3);
  return `${formatNumber(bytes / 1000 ** power)} ${['B', 'kB', 'MB', 'GB'][power]}`;
}

export function formatSeconds(seconds: number): string {
  if (seconds < 60) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Cuts the start, because the end of a dotted name tells most. */
export function shorten(text: string, limit: number): string {
  const points = Array.from(text);
  if (points.length <= limit) return text;
  return `…${points
    .slice(1 - limit)
    .join('')
    .replace(/^\w{0,6}\./, '')}`;
}

/** Cuts the end, because the start of an expression or an operation's name tells most. */
export function truncate(text: string, limit: number): string {
  const points = Array.from(text);
  return points.length <= limit ? text : `${points.slice(0, limit - 1).join('')}…`;
}

export function withoutBackticks(text: string): string {
  return text.replaceAll('`', '');
}
