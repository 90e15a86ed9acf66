// What to show of how training went. gradviz/render/summary.py makes the same choices for text.
import type { Health, Loss, Remark, TraceData } from './trace';

export const isStuck = ({ trend }: Loss) => trend === 'flat' || trend === 'rising';

/** Such as "the loss is flat", or null where no objective is flat or rising. */
export function stuckClause({ losses }: Health): string | null {
  const stuck = losses.find(isStuck);
  return stuck ? `${losses.length === 1 ? 'the' : 'a'} loss is ${stuck.trend}` : null;
}

/** An error or a warning has its own help, which general advice could contradict. */
export function adviceFor({ findings, health }: TraceData): Remark[] {
  return findings.some(({ severity }) => severity !== 'note') ? [] : health.advice;
}

/** Each objective's sentence, and the other remarks. Sentences go by order, so all pair or none. */
export function splitSummary({ losses, summary }: Health): { sentences: string[]; rest: Remark[] } {
  const sentences = summary.filter(({ topic }) => topic === 'loss').map(({ text }) => text);
  if (sentences.length !== losses.length) return { sentences: [], rest: summary };
  return { sentences, rest: summary.filter(({ topic }) => topic !== 'loss') };
}
