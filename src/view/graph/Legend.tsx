import type { ComponentChildren } from 'preact';
import { PROGRESS_WORDS } from './captions';

const face = (radius = 3) => (
  <rect class="gv-face" x={1} y={1} width={26} height={14} rx={radius} />
);
const wire = <path class="gv-wire" d="M1 8h26" />;

const ENTRIES: [className: string, sample: ComponentChildren, meaning: string][] = [
  ['gv-box gv-box-ran', [face(), <path class="gv-tick" d="M4 10l2 2 3-4.5" />], PROGRESS_WORDS.ran],
  ['gv-box gv-box-pending', face(), PROGRESS_WORDS.pending],
  ['gv-box gv-box-failed', face(), PROGRESS_WORDS.failed],
  [
    'gv-box',
    <g class="gv-box" data-alarm>
      {face()}
    </g>,
    'has the problem that it names',
  ],
  ['gv-box gv-box-freed', face(), PROGRESS_WORDS.freed],
  ['gv-box gv-box-no-gradient', face(), PROGRESS_WORDS['no-gradient']],
  ['gv-box', [face(), <path class="gv-saves" d="M18 2h8v8z" />], 'saves tensors for backward'],
  ['gv-box', face(7), 'parameter or input'],
  ['gv-box', [<g transform="translate(2 2)">{face()}</g>, face()], 'folded; click to open'],
  ['gv-edge', wire, 'a tensor, with its shape'],
  ['gv-edge gv-edge-carrier', wire, 'carries an old graph onward'],
  ['gv-edge gv-edge-detached', wire, 'values only, no gradient'],
  ['gv-edge gv-edge-bridge', wire, 'hidden operations; click the count'],
];

export function Legend() {
  return (
    <ul class="gv-legend" aria-label="Legend">
      {ENTRIES.map(([className, sample, meaning]) => (
        <li>
          <svg viewBox="0 0 30 18" aria-hidden="true">
            <g class={className}>{sample}</g>
          </svg>
          {meaning}
        </li>
      ))}
    </ul>
  );
}
