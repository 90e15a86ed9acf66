import { isStuck } from '../../model/health';
import type { Loss } from '../../model/trace';
import { counted, formatLoss } from '../format';
import { Icon } from '../parts/Icon';
import { Prose } from '../parts/Prose';
import { PlaceLink } from '../parts/Source';

/** `sentence` is the trace's own, which alone knows such things as the chance level. */
export function Objective({ loss, sentence }: { loss: Loss; sentence: string | undefined }) {
  const { name, trend, first, last, steps, place } = loss;
  const plainly = trend === 'unknown' ? 'has no clear trend' : `is ${trend}`;
  // The other sentences give both ends already.
  const showsEnds = sentence === undefined || trend === 'flat';
  return (
    <li class={isStuck(loss) ? 'gv-objective gv-stuck' : 'gv-objective'}>
      <Icon name={trend === 'unknown' ? 'undecided' : trend} />
      <p>
        <Prose text={sentence ?? `${name === null ? 'the loss' : `\`${name}\``} ${plainly}`} />
      </p>
      <p class="gv-objective-course">
        <PlaceLink place={place} />
        <span>
          {showsEnds && `${formatLoss(first)} → ${formatLoss(last)} in `}
          {steps > 0 && counted(steps, 'step')}
        </span>
      </p>
    </li>
  );
}
