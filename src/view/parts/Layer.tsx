import type { Place } from '../../model/trace';
import { breakable } from './breakable';

/** The module that ran beneath a line. Every call in a library's model has the same line. */
export function Layer({ place: { module, library } }: { place: Place }) {
  if (module === null || library.length === 0) return null;
  return (
    <span class="gv-place gv-muted">
      in <code>{breakable(module)}</code>
    </span>
  );
}
