import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import { signal } from '@preact/signals';
import type { ControlsFor } from '../model/fixes';
import type { View } from '../model/selection';
import { goToFrom } from '../view/goTo';
import { mountWorkbench } from '../view/mount';
import { labHost } from './host';
import { MIME_TYPE, traceFromOutput, type OpenTrace } from './traces';

interface Options {
  controlsAt: (trace: OpenTrace, output: Element) => ControlsFor;
  traceDeeply: (trace: OpenTrace, output: Element) => void;
  /** The user has turned to this output. */
  onUse: (trace: OpenTrace, output: Element) => void;
}

/** A cell's output. It needs no kernel, and follows the stream where there is one. */
class TraceOutput extends Widget implements IRenderMime.IRenderer {
  private trace: OpenTrace | null = null;
  private unmount: (() => void) | undefined;

  constructor(private readonly options: Options) {
    super();
    for (const type of ['click', 'focusin']) {
      this.node.addEventListener(type, () => this.trace && options.onUse(this.trace, this.node));
    }
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const trace = traceFromOutput(model.data[MIME_TYPE]);
    // The final update must not cost the user their zoom and folding.
    if (trace !== this.trace) {
      this.unmount?.();
      this.trace = trace;
      const view = signal<View>('findings');
      const controlsFor = this.options.controlsAt(trace, this.node);
      const traceDeeply = () => this.options.traceDeeply(trace, this.node);
      const goTo = goToFrom(this.node);
      const host = labHost(trace, { view, fit: 'inline', goTo, controlsFor, traceDeeply });
      this.unmount = mountWorkbench(this.node, host);
    }
    return Promise.resolve();
  }

  override dispose(): void {
    this.unmount?.();
    super.dispose();
  }
}

export const rendererFactory = (options: Options): IRenderMime.IRendererFactory => ({
  // The views validate their data and never treat it as markup.
  safe: true,
  mimeTypes: [MIME_TYPE],
  // Ahead of the widget's -10, which cannot draw without a kernel.
  defaultRank: -20,
  createRenderer: () => new TraceOutput(options),
});
