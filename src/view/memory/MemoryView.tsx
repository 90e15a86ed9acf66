import { useState } from 'preact/hooks';
import { bytesOf, type Use } from '../../model/memory';
import type { TraceData } from '../../model/trace';
import { formatBytes } from '../format';
import { Empty } from '../parts/Message';
import { Parts } from './Parts';
import { Uses } from './Uses';

export function MemoryView({ trace: { memory } }: { trace: TraceData }) {
  const [name, setName] = useState<string | null>(null);
  const [by, setBy] = useState<'module' | 'line'>('module');
  const [use, setUse] = useState<Use | null>(null);
  const shown = memory?.devices.find(({ device }) => device === name) ?? memory?.devices[0];
  if (!memory || !shown) {
    return (
      <Empty title="No memory was counted in this trace">
        It is counted at the first backward pass, and when torch runs out of it.
      </Empty>
    );
  }
  const only = use && shown.total[use] > 0 ? use : null;
  return (
    <div class="gv-page gv-memory">
      <header>
        <h3>
          {formatBytes(bytesOf(shown.total, null))} on {shown.device}
        </h3>
        <p class="gv-muted">
          {memory.ran_out
            ? 'What tensors held when the memory ran out.'
            : `What step ${memory.step} held as backward began, with its gradients and optimizer state.`}{' '}
          Shared memory counts once.
          {memory.is_partial && ' The graphs were too large to weigh whole.'}
        </p>
      </header>
      <Uses total={shown.total} only={only} onChoose={setUse} />
      <div class="gv-memory-controls">
        <div class="gv-segments" role="group" aria-label="Split">
          {(['module', 'line'] as const).map((each) => (
            <button type="button" aria-pressed={each === by} onClick={() => setBy(each)}>
              By {each}
            </button>
          ))}
        </div>
        {memory.devices.length > 1 && (
          <select
            aria-label="Device"
            value={shown.device}
            onChange={(event) => setName(event.currentTarget.value)}
          >
            {memory.devices.map(({ device, total }) => (
              <option value={device}>
                {device}: {formatBytes(bytesOf(total, null))}
              </option>
            ))}
          </select>
        )}
      </div>
      <Parts
        key={`${shown.device} ${by} ${memory.ran_out}`}
        by={by}
        rows={by === 'module' ? shown.modules : shown.lines}
        places={memory.places}
        only={only}
      />
    </div>
  );
}
