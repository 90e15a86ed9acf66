import { placeName, spanOf } from '../../model/places';
import type { Place } from '../../model/trace';
import { useHost } from '../host';
import { breakable } from './breakable';

export function PlaceLink({ place }: { place: Place }) {
  const { goTo } = useHost();
  const name = placeName(place);
  if (!goTo || place.line === null) {
    return (
      <span class="gv-place" title={place.file ?? undefined}>
        {name}
      </span>
    );
  }
  return (
    <button
      type="button"
      class="gv-place gv-link"
      title={place.file ?? 'Go to this line'}
      onClick={() => goTo(place)}
    >
      {name}
    </button>
  );
}

interface LineProps {
  place: Place;
  culprit?: boolean;
  /** Further spans on the same line. */
  also?: Place[];
}

/** The place's line without its indentation, with the spans underlined. */
export function SourceLine({ place, culprit = false, also = [] }: LineProps) {
  const { source } = place;
  if (source.trim() === '') return null;
  const spans = [place, ...also].map(spanOf);
  const start = source.length - source.trimStart().length;
  const ends = spans.flatMap(({ from, to }) => [from, to]).filter((end) => end > start);
  const cuts = [...new Set([start, ...ends])].sort((a, b) => a - b);
  return (
    <code class="gv-source">
      {cuts.map((cut, index) => {
        const text = breakable(source.slice(cut, cuts[index + 1]));
        const span = spans.findIndex(({ from, to }) => from <= cut && cut < to);
        if (span < 0) return text;
        return <mark class={culprit && span === 0 ? 'gv-span-culprit' : undefined}>{text}</mark>;
      })}
    </code>
  );
}

/** The line of an installed package at which the place's call was made. */
export function PackageSource({ place, culprit = false }: Pick<LineProps, 'place' | 'culprit'>) {
  if (!place.inside) return null;
  const { package: name, version, file, line, source, column, end_column } = place.inside;
  return (
    <div class="gv-inside">
      <p>
        Inside {[name, version].filter(Boolean).join(' ')},{' '}
        <code>{breakable(place.inside.function)}</code>
      </p>
      <SourceLine place={{ ...place, source, column, end_column }} culprit={culprit} />
      <p>{breakable(line === null ? file : `${file}, line ${line}`)}</p>
    </div>
  );
}

export function LibraryFrames({ place }: { place: Place }) {
  if (place.library.length === 0) return null;
  return (
    <details class="gv-more">
      <summary>Library calls beneath this line</summary>
      <ol class="gv-frames">
        {place.library.map((frame) => (
          <li title={frame.file}>
            <code>{frame.function}</code> {frame.file.split(/[\\/]/).slice(-2).join('/')}
            {frame.line !== null && `:${frame.line}`}
          </li>
        ))}
      </ol>
    </details>
  );
}
