// Runs Graphviz in one shared worker, or on the main thread where the page forbids workers.

const LISTENER = `
onmessage = ({ data: dot, ports: [port] }) =>
  engine.run(dot).then(
    (json) => port.postMessage({ json }),
    (error) => port.postMessage({ error: String(error) }),
  );
postMessage('ready');
engine.run('digraph { subgraph cluster { a -> b } }').catch(() => {});`;

let worker: Promise<Worker | null> | undefined;

async function startWorker(): Promise<Worker | null> {
  const { default: script } = await import('built:engine-text');
  const url = URL.createObjectURL(new Blob([script, LISTENER], { type: 'text/javascript' }));
  try {
    const started = new Worker(url, { name: 'gradviz layout' });
    return await new Promise((resolve) => {
      started.onmessage = () => resolve(started);
      started.onerror = () => resolve(null);
    });
  } catch {
    return null;
  } finally {
    URL.revokeObjectURL(url);
  }
}

/** Compiling Graphviz takes longer than a layout, so it can begin before there is a graph. */
export function prepareGraphviz(): Promise<Worker | null> {
  return (worker ??= startWorker().catch(() => null));
}

export async function runGraphviz(dot: string): Promise<string> {
  const ready = await prepareGraphviz();
  if (!ready) return (await import('built:engine')).run(dot);
  const { port1, port2 } = new MessageChannel();
  ready.postMessage(dot, [port2]);
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }: MessageEvent<{ json: string } | { error: string }>) => {
      port1.close();
      if ('json' in data) resolve(data.json);
      else reject(new Error(data.error));
    };
  });
}
