// The kernel does the comparing: see gradviz/notebook/comparing.py.
import type { Kernel } from '@jupyterlab/services';
import { comparable } from '../model/comparison';
import { parseTrace } from '../model/parse';
import type { ComparisonData, TraceData } from '../model/trace';

const TARGET = 'gradviz.compare';
const SERVE = "__import__('gradviz.notebook.comparing', fromlist=['serve']).serve()";
// A server closes the connection at a message of 10 MB, and a character can take six bytes.
const PIECE = /[^]{1,1000000}/gu;

export interface Labelled {
  label: string;
  trace: TraceData;
}

/** It waits for its turn in a busy kernel, and rejects with a sentence for the user. */
export async function compareIn(
  kernel: Kernel.IKernelConnection,
  a: Labelled,
  b: Labelled,
): Promise<ComparisonData> {
  const request = { code: SERVE, silent: true, store_history: false, stop_on_error: false };
  const { content } = await kernel.requestExecute(request).done.catch(() => {
    throw new Error('The kernel stopped before it could compare the runs.');
  });
  if (content.status === 'error') {
    throw new Error('Comparing needs the newest jupyterlab-gradviz in this notebook’s kernel.');
  }
  return new Promise((resolve, reject) => {
    const comm = kernel.createComm(TARGET);
    comm.onClose = () => reject(new Error('The kernel did not compare the runs. Choose again.'));
    comm.onMsg = ({ content: { data } }) => {
      const found = data.trace ? parseTrace(data.trace).trace?.comparison : null;
      if (found) resolve(found);
      else reject(new Error(typeof data.problem === 'string' ? data.problem : 'No answer came.'));
    };
    comm.open();
    for (const [run, { trace }] of Object.entries({ a, b })) {
      for (const [text] of JSON.stringify(comparable(trace)).matchAll(PIECE)) {
        comm.send({ run, text });
      }
    }
    comm.send({ labels: [a.label, b.label] });
  });
}
