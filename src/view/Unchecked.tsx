import type { TraceData } from '../model/trace';
import { counted } from './format';
import { Alert } from './parts/Message';

/** What should have been checked and was not. It stands above every view. */
export function Unchecked({ trace }: { trace: TraceData }) {
  const { fault, failed_rules: rules, unseen_backward_calls: unseen } = trace;
  const gaps = rules.map(
    (rule) => `kind \`${rule.kind}\`, once its rule had failed (${rule.fault})`,
  );
  if (unseen > 0) {
    gaps.push(
      `${counted(unseen, 'backward call')} that ran out of the trace’s sight, as on another thread`,
    );
  }
  return (
    <>
      {fault && <Alert text={`gradviz failed and stopped tracing; your code went on. ${fault}`} />}
      {gaps.length > 0 && <Alert text={`Not checked: ${gaps.join('; ')}.`} />}
    </>
  );
}
