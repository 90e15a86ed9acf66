"""Attaches gradviz to an IPython shell, and detaches it."""

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from gradviz.notebook import history, registry
from gradviz.notebook.magics import GradtraceMagics
from gradviz.notebook.runs import Remember
from gradviz.notebook.tracer import CellTracer
from gradviz.verify import origin


def load(shell: InteractiveShell, remember: Remember) -> None:
    if _tracer_of(shell) is None:
        tracer = CellTracer(shell, remember)
        tracer.attach()
        shell.register_magics(GradtraceMagics(shell, tracer))


def unload(shell: InteractiveShell) -> None:
    if tracer := _tracer_of(shell):
        tracer.detach()
        manager = shell.magics_manager
        del manager.registry[GradtraceMagics.__name__]
        for kind in ("line", "cell"):
            manager.magics[kind].pop("gradtrace", None)


def current_tracer() -> CellTracer:
    """The running shell's tracer, loading the extension if need be."""
    shell = get_ipython()
    if shell is None or shell.extension_manager is None:
        raise RuntimeError("there is no IPython shell here; use `with gradviz.trace():` instead")
    shell.extension_manager.load_extension("gradviz")
    tracer = _tracer_of(shell)
    assert tracer is not None
    return tracer


def is_watching() -> bool:
    shell = get_ipython()
    tracer = shell and _tracer_of(shell)
    return bool(tracer and tracer.is_watching)


def origin_of_block(ignore: tuple[str, ...]) -> origin.Origin | None:
    """Called by each `gradviz.trace()`. None outside a cell."""
    shell = get_ipython()
    if shell is None:
        return None
    if _tracer_of(shell) is None:
        # So that findings name cells, not their temporary files.
        registry.register_history(shell)
        history.catch_up(shell)
    cells = history.so_far()
    return origin.of_cells(cells, ignore, history.next_block()) if cells else None


def _tracer_of(shell: InteractiveShell) -> CellTracer | None:
    magics = shell.magics_manager.registry.get(GradtraceMagics.__name__)
    return magics.tracer if isinstance(magics, GradtraceMagics) else None
