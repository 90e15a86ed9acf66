import type { NotebookPanel } from '@jupyterlab/notebook';
import type { Kernel, KernelMessage } from '@jupyterlab/services';
import { useEffect, useState } from 'preact/hooks';
import { callGradviz, tracesEveryCell } from './traceCell';

/** `%gradtrace on` and `off`. The kernel has the truth, since a cell can flip the switch too. */
export function EveryCellSwitch({ panel }: { panel: NotebookPanel }) {
  const [on, setOn] = useState(false);
  const [waiting, setWaiting] = useState(false);
  const { sessionContext } = panel;

  useEffect(() => {
    const ask = () => {
      void tracesEveryCell(panel).then(setOn);
    };
    const onMessage = (_: unknown, { header, content }: KernelMessage.IMessage) => {
      const code = header.msg_type === 'execute_input' && 'code' in content ? content.code : '';
      if (/gradtrace\s+o(n|ff)|load_ext\s+gradviz/.test(code as string)) ask();
    };
    const onStatus = (_: unknown, status: Kernel.Status) => {
      if (/restarting|dead/.test(status)) setOn(false);
    };
    sessionContext.iopubMessage.connect(onMessage);
    sessionContext.statusChanged.connect(onStatus);
    sessionContext.kernelChanged.connect(ask);
    ask();
    return () => {
      sessionContext.iopubMessage.disconnect(onMessage);
      sessionContext.statusChanged.disconnect(onStatus);
      sessionContext.kernelChanged.disconnect(ask);
    };
  }, [panel, sessionContext]);

  const flip = async () => {
    if (waiting) return;
    setWaiting(true);
    const call = `trace_every_cell(${on ? 'False' : 'True'})`;
    if (await callGradviz(panel, call).catch(() => false)) setOn(!on);
    setWaiting(false);
  };
  return (
    <button
      type="button"
      class="gv-switch"
      role="switch"
      aria-checked={on}
      title="Like %gradtrace on: a cell shows something only when there is a finding"
      onClick={() => void flip()}
    >
      <span class="gv-switch-track" />
      Trace every cell
      {waiting && <span class="gv-muted">waiting for the kernel</span>}
    </button>
  );
}
