import type { TraceData } from '../../model/trace';
import { counted } from '../format';
import { HealthSummary } from '../health/HealthSummary';
import { Prose } from '../parts/Prose';
import { FindingCard } from './FindingCard';
import { Verdict } from './Verdict';

/** `brief` leaves the footnotes closed. */
export function FindingsView({ trace, brief }: { trace: TraceData; brief?: boolean }) {
  const { findings, blind_spots: blindSpots, ignored, error } = trace;
  const open = findings.length === 0 && !brief;
  return (
    <div class="gv-findings">
      {findings.length === 0 && <Verdict trace={trace} />}
      {findings.map((finding) => (
        <FindingCard key={finding.id} finding={finding} />
      ))}
      <HealthSummary trace={trace} />
      <div class="gv-footnotes">
        {ignored > 0 && <p class="gv-muted">{counted(ignored, 'finding')} ignored.</p>}
        {error && (
          <details class="gv-more" open={open}>
            <summary>The exception</summary>
            <code class="gv-source">{error}</code>
          </details>
        )}
        {blindSpots.length > 0 && (
          <details class="gv-more" open={open}>
            <summary>Not observed ({blindSpots.length})</summary>
            <ul class="gv-bullets">
              {blindSpots.map((spot) => (
                <li>
                  <Prose text={spot} />
                </li>
              ))}
            </ul>
          </details>
        )}
      </div>
    </div>
  );
}
