import type { NotebookPanel } from '@jupyterlab/notebook';
import type { Kernel } from '@jupyterlab/services';
import { signal } from '@preact/signals';
import type { Plan, Progress, Result, Verifying } from '../../model/fixes';
import type { Finding, Fix } from '../../model/trace';

const TARGET = 'gradviz.verify';
const GONE: Kernel.Status[] = ['restarting', 'autorestarting', 'terminating', 'dead'];
const NOT_HELD =
  'Only the kernel that made this trace can verify it. Run the cells and trace again first.';

type Reply =
  ({ type: 'plan' } & Plan) | ({ type: 'progress' } & Progress) | ({ type: 'result' } & Result);

/** One fix's verification. The kernel does the work: see gradviz/notebook/verifying.py. */
export class FixVerifier {
  readonly status = signal<Verifying>({ state: 'idle' });
  private comm: Kernel.IComm | null = null;
  private release: (() => void) | null = null;

  ask(panel: NotebookPanel | null, trace: string, finding: Finding, fix: Fix): void {
    const kernel = panel?.sessionContext.session?.kernel;
    if (!kernel?.handleComms) return this.end({ state: 'refused', reason: NOT_HELD });
    this.end({ state: 'asking' });
    const comm = (this.comm = kernel.createComm(TARGET));
    const lost = () => {
      if (this.comm !== comm) return;
      // There is nobody left to tell that it closes.
      this.comm = null;
      const asking = this.status.peek().state === 'asking';
      this.end({ state: 'refused', reason: asking ? NOT_HELD : 'The kernel stopped.' });
    };
    const onStatus = (_: unknown, status: Kernel.Status) => GONE.includes(status) && lost();
    kernel.statusChanged.connect(onStatus);
    kernel.disposed.connect(lost);
    this.release = () => {
      kernel.statusChanged.disconnect(onStatus);
      kernel.disposed.disconnect(lost);
    };
    comm.onClose = lost;
    comm.onMsg = ({ content }) => {
      if (this.comm === comm) this.receive(content.data as unknown as Reply);
    };
    comm.open({ trace, finding: finding.id, fix: fix as never });
  }

  start(timeout: number, skip: number[]): void {
    if (this.status.peek().state !== 'planned') return;
    this.status.value = { state: 'running', progress: { fixed: false, part: null, step: null } };
    this.comm?.send({ timeout, skip });
  }

  cancel(): void {
    this.end({ state: 'idle' });
  }

  private receive(reply: Reply): void {
    if (reply.type === 'plan') this.status.value = { state: 'planned', plan: reply };
    else if (reply.type === 'progress') this.status.value = { state: 'running', progress: reply };
    else this.end({ state: 'done', result: reply });
  }

  /** Closing the comm is what stops the scratch process. */
  private end(status: Verifying): void {
    const { comm } = this;
    this.release?.();
    this.comm = this.release = null;
    if (comm && !comm.isDisposed) comm.close();
    this.status.value = status;
  }
}
