"""`%%gradtrace` and `%gradtrace` as IPython sees them: attaches gradviz to a shell, and detaches it."""

import inspect

from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from gradviz.notebook import history, registry, syntax
from gradviz.notebook.runs import Remember
from gradviz.notebook.tracer import CellTracer
from gradviz.verify import origin

# Below the top of a cell, IPython takes `%%gradtrace` for a line magic of this name.
_MISPLACED = "%gradtrace"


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
            --light         For long runs. After the first steps, keep only summaries, and
                            trace in full now and then, or after a NaN, spike or change.
            --deep          Also record steps, and experiment on copies of them: wrong
                            gradients, samples that mix, and leaks from the future.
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
            self.tracer.watch_with(options)
            print("gradviz: tracing every cell from the next one on; only findings are shown")
        elif switch == "off":
            self.tracer.watch_with(None)
            print("gradviz: tracing only cells that begin with %%gradtrace")
        else:
            self.tracer.last_error.explain(self.tracer.running.cell)
        return None


def load(shell: InteractiveShell, remember: Remember) -> None:
    if tracer_of(shell) is None:
        tracer = CellTracer(shell, remember)
        tracer.attach()
        shell.register_magics(GradtraceMagics(shell, tracer))
        shell.magics_manager.magics["line"][_MISPLACED] = _misplaced


def _misplaced(line: str) -> None:
    raise UsageError(
        "%%gradtrace must come first in its cell. Move the lines above it to a cell of their own."
    )


def unload(shell: InteractiveShell) -> None:
    if tracer := tracer_of(shell):
        tracer.detach()
        manager = shell.magics_manager
        del manager.registry[GradtraceMagics.__name__]
        for kind in ("line", "cell"):
            manager.magics[kind].pop("gradtrace", None)
        manager.magics["line"].pop(_MISPLACED, None)


def current_tracer() -> CellTracer:
    """The running shell's tracer, loading the extension if need be."""
    shell = get_ipython()
    if shell is None or shell.extension_manager is None:
        raise RuntimeError("there is no IPython shell here; use `with gradviz.trace():` instead")
    shell.extension_manager.load_extension("gradviz")
    tracer = tracer_of(shell)
    assert tracer is not None
    return tracer


def origin_of_block(ignore: tuple[str, ...]) -> origin.Origin | None:
    """Called by each `gradviz.trace()`. None outside a cell."""
    shell = get_ipython()
    if shell is None:
        return None
    if tracer := tracer_of(shell):
        tracer.last_error.is_traced = True
    else:
        registry.register_history(shell)  # so that findings name cells, not their temporary files
        history.catch_up(shell)
    cells = history.so_far()
    return origin.of_cells(cells, shell.user_ns, ignore, history.next_block()) if cells else None


def tracer_of(shell: InteractiveShell | None) -> CellTracer | None:
    magics = shell and shell.magics_manager.registry.get(GradtraceMagics.__name__)
    return magics.tracer if isinstance(magics, GradtraceMagics) else None
