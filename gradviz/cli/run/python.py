"""Starts a script or a module the way `python` does."""

import builtins
import pkgutil
import runpy
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what Python itself calls for -m


def run_script(path: str, arguments: Sequence[str], edited: CodeType | None = None) -> None:
    """`runpy.run_path` would give a relative `__file__`, and take `__main__` away before `atexit` runs."""
    sys.argv = [path, *arguments]
    file = str(Path(path).absolute())
    main = _new_main()
    if pkgutil.get_importer(file) is not None:  # a folder or a zip file with a __main__.py
        sys.path[: 0 if sys.flags.safe_path else 1] = [file]
        _run_as_main("__main__", alter_argv=False)
        return
    start_path_at(str(Path(file).resolve().parent))
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(edited or compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def run_module(name: str, arguments: Sequence[str]) -> None:
    sys.argv = ["-m", *arguments]
    _new_main()
    start_path_at(str(Path.cwd()))
    _run_as_main(name, alter_argv=True)


def wait_for_threads() -> None:
    """A program has not ended until its threads have. Python itself makes this call on exit."""
    threading._shutdown()  # type: ignore[attr-defined]


def start_path_at(folder: str) -> None:
    """Replaces the entry that Python put first for gradviz's own sake."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _new_main() -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return main
