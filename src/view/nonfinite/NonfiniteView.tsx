import type { PathStop, TraceData } from '../../model/trace';
import { counted } from '../format';
import { useHost } from '../host';
import { Empty } from '../parts/Message';
import { EvidenceLinks } from '../parts/NodeLink';
import { SourceLine } from '../parts/Source';

const STATES: Record<PathStop['state'], { word: string; sign: string; meaning: string }> = {
  born: { word: 'Born', sign: '✱', meaning: 'the bad values first appear here' },
  'passed-on': { word: 'Passed on', sign: '↓', meaning: 'bad values came in and went out' },
  healed: { word: 'Healed', sign: '✓', meaning: 'the result is finite again' },
  unchecked: { word: 'Unchecked', sign: '?', meaning: 'these values were not examined' },
  damaged: { word: 'Damaged', sign: '✕', meaning: 'the bad values end up here' },
};

const PHASES: Record<PathStop['phase'], string> = {
  input: 'in the input',
  forward: 'in forward',
  backward: 'in backward',
  update: 'in the update',
};

export function NonfiniteView({ trace }: { trace: TraceData }) {
  const { selection } = useHost();
  const path = selection.finding.value?.path ?? [];
  if (path.length > 0) {
    return (
      <div class="gv-page">
        <ol class="gv-rail" aria-label="Path of the non-finite values">
          {path.map((stop, at) => (
            <Stop stop={stop} isNewStep={stop.step !== path[at - 1]?.step} />
          ))}
        </ol>
      </div>
    );
  }
  const other = trace.findings.find((finding) => finding.path.length > 0);
  return (
    <Empty title="No NaN or Inf to follow">
      {other ? (
        <button type="button" class="gv-link" onClick={() => selection.chooseFinding(other.id)}>
          Show the finding that has some
        </button>
      ) : (
        'When one reaches a loss, gradient or parameter, this view follows it from where it was born.'
      )}
    </Empty>
  );
}

const indexText = (index: number[]) => `[${index.join(', ')}]`;

function tally({ nan, inf, size, index }: PathStop): string | null {
  const kinds = [
    nan && `${nan.toLocaleString('en')} NaN`,
    inf && `${inf.toLocaleString('en')} Inf`,
  ];
  const bad = kinds.filter(Boolean).join(' and ');
  if (!bad) return null;
  const among = size === null ? '' : ` in ${counted(size, 'value')}`;
  const which = (nan ?? 0) + (inf ?? 0) > 1 ? 'the first at' : 'at';
  return bad + among + (index?.length ? `, ${which} index ${indexText(index)}` : '');
}

function Stop({ stop, isNewStep }: { stop: PathStop; isNewStep: boolean }) {
  const { selection } = useHost();
  const { state, phase, op, place, step, node, batch, first_in_data: inData } = stop;
  const name = batch ?? stop.name;
  // Data is not made by a call, so it goes by its name.
  const subject = phase === 'input' && op === 'input' ? (stop.name ?? op) : op;
  const { word, sign, meaning } = STATES[state];
  return (
    <li
      class={`gv-stop gv-stop-${state}`}
      data-bad={state === 'born' || state === 'damaged' || undefined}
      aria-current={(node !== null && node === selection.node.value) || undefined}
    >
      <span class="gv-marker" aria-hidden="true">
        {sign}
      </span>
      <div>
        <p>
          <b title={meaning}>{word}</b> <code>{subject}</code>{' '}
          <span class="gv-muted gv-nowrap">
            {PHASES[phase]}
            {isNewStep && step !== null && `, step ${step}`}
          </span>
        </p>
        <p class="gv-muted">
          {name !== null && name !== subject && (
            <>
              {phase === 'backward' && 'At '}
              <code>{name}</code>:{' '}
            </>
          )}
          {tally(stop) ?? meaning}
        </p>
        {inData && stop.name !== null && (
          <p class="gv-muted">
            <code>{stop.name}</code>: its first bad element is at index {indexText(inData)}
          </p>
        )}
        <SourceLine place={place} culprit={state === 'born'} />
        {stop.operands.length > 0 && <Operands stop={stop} />}
        <EvidenceLinks place={place} node={node} />
      </div>
    </li>
  );
}

function Operands({ stop: { state, operands } }: { stop: PathStop }) {
  return (
    <details class="gv-operands" open={state === 'born'}>
      <summary>Operands</summary>
      <table class="gv-table">
        <tbody>
          {operands.map(({ name, value }) => (
            <tr>
              <th scope="row">
                <code>{name}</code>
              </th>
              <td>
                <code>{value}</code>
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </details>
  );
}
