// A kernel broadcasts a run to every notebook that shares it, and names only the connection that
// asked for it. A reload makes new connections, so the browser remembers who started recent runs.
const KEY = 'gradviz:starters';
const REMEMBERED = 50;

function read(): Map<string, string> {
  try {
    return new Map(JSON.parse(localStorage.getItem(KEY) ?? '[]') as [string, string][]);
  } catch {
    return new Map();
  }
}

/** The path of the notebook that started the run, if it did so in this browser. */
export const starterOf = (traceId: string) => read().get(traceId);

export function rememberStarter(traceId: string, path: string): void {
  const starters = read();
  if (starters.get(traceId) === path) return;
  try {
    localStorage.setItem(KEY, JSON.stringify([...starters.set(traceId, path)].slice(-REMEMBERED)));
  } catch {
    // Without storage, a run is found by its cell's id.
  }
}
