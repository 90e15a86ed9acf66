import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import { drawingOf, type Drawing, type Plan } from './drawing';
import { runGraphviz } from './runner';

interface Result {
  dot: string;
  json?: string;
  error?: string;
}

/** The plan laid out. The last drawing stays until the next is ready, and `busy` says so. */
export function useDrawing(plan: Plan) {
  const [result, setResult] = useState<Result | null>(null);
  const [running, setRunning] = useState(false);
  const last = useRef<Drawing | null>(null);
  const { dot } = plan;
  const busy = result?.dot !== dot;

  // One layout at a time: plans that were overtaken meanwhile are never laid out.
  useLayoutEffect(() => {
    if (!busy || running) return;
    setRunning(true);
    runGraphviz(dot)
      .then(
        (json) => setResult({ dot, json }),
        (error: unknown) => setResult({ dot, error: String(error) }),
      )
      .finally(() => setRunning(false));
  }, [dot, busy, running]);

  const fresh = useMemo(
    () => (result?.json && result.dot === plan.dot ? drawingOf(plan, result.json) : null),
    [plan, result],
  );
  last.current = fresh ?? last.current;
  return { drawing: last.current, busy, error: busy ? undefined : result.error };
}
