import type { Timeline, TraceData } from '../../model/trace';
import { useHost } from '../host';
import { Empty } from '../parts/Message';
import { TimelineCard } from './TimelineCard';

export function VersionsView({ trace }: { trace: TraceData }) {
  const finding = useHost().selection.finding.value;
  const own = finding !== null && finding.timelines.length > 0;
  const timelines = own
    ? finding.timelines
    : finding?.graph
      ? trace.timelines.map(withoutNodes)
      : trace.timelines;
  if (timelines.length === 0) {
    return (
      <Empty title="No tensor versions to show">
        Tensors appear here when a finding or a completed step has saved them for backward.
      </Empty>
    );
  }
  return (
    <div class="gv-page">
      <p class="gv-muted">
        {own
          ? 'Each in-place write raises a tensor’s version. Backward needs the version that was saved.'
          : `${finding ? 'This finding involves no version conflict. ' : ''}These are some of the tensors from an ordinary step; each in-place write raises a version.`}
      </p>
      <div class="gv-timelines">
        {timelines.map((timeline, index) => (
          <TimelineCard key={`${index}:${timeline.name}`} timeline={timeline} open={index === 0} />
        ))}
      </div>
    </div>
  );
}

/** An ordinary step's node ids mean nothing in a finding's graph. */
function withoutNodes(timeline: Timeline): Timeline {
  return { ...timeline, events: timeline.events.map((event) => ({ ...event, node: null })) };
}
