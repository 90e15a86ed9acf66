"""An autograd debugger for PyTorch.

In a notebook, run `%load_ext gradviz` and put `%%gradtrace` on top of a cell. Anywhere else:

    with gradviz.trace() as trace:
        train()
    print(trace)
"""

from typing import TYPE_CHECKING

from gradviz import api
from gradviz.api import Comparison, Trace, compare, last, load, trace
from gradviz.model.errors import Stopped
from gradviz.model.storage import TraceFileError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__version__ = "0.1.0"
__all__ = ["Comparison", "Stopped", "Trace", "TraceFileError", "compare", "last", "load", "trace"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from gradviz.notebook import extension

    extension.load(shell, api.remember)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from gradviz.notebook import extension

    extension.unload(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "jupyterlab-gradviz"}]
