"""`%%gradtrace` and `%gradtrace` as IPython sees them."""

import inspect

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from gradviz.notebook import syntax
from gradviz.notebook.tracer import CellTracer


@magics_class
class GradtraceMagics(Magics):
    def __init__(self, shell: InteractiveShell, tracer: CellTracer) -> None:
        super().__init__(shell)
        self.tracer = tracer

    @no_var_expand
    @line_cell_magic
    def gradtrace(self, line: str, cell: str | None = None) -> object:
        """Find out why PyTorch training fails or does not learn.

        Usage::

            %%gradtrace [options]     Trace this cell and show what was found.
            %gradtrace                Explain the last error, though nothing was traced.
            %gradtrace on [options]   Trace every cell; show something only for a finding.
            %gradtrace off            Stop doing so.

        Options::

            --stop          Raise gradviz.Stopped at the first error, before the optimizer
                            writes bad values, so that %debug opens there.
            --ignore KIND   Count findings of this kind, such as graph-growth, but do not
                            report them. May be repeated.
            -h, --help      Print this, and run nothing.

        A traced cell gives the same results and exceptions as an untraced one.
        Afterwards, gradviz.last() returns the trace, to inspect, save or export.
        """
        __tracebackhide__ = True
        if syntax.asks_for_help(line):
            print((inspect.getdoc(GradtraceMagics.gradtrace) or syntax.USAGE).replace("::", ":"))
            return None
        if cell is not None:
            return self.tracer.run_nested(cell, syntax.parse_cell_arguments(line))
        switch, options = syntax.parse_line_arguments(line)
        if switch == "on":
            self.tracer.watch(options)
            print("gradviz: tracing every cell from the next one on; only findings are shown")
        elif switch == "off":
            self.tracer.unwatch()
            print("gradviz: tracing only cells that begin with %%gradtrace")
        else:
            self.tracer.explain_last_error()
        return None
