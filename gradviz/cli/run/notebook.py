"""Runs a notebook's cells in this process, as Run All would in a kernel."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from traitlets.config import Config

from gradviz.cli import terminal
from gradviz.cli.notebooks import CodeCell
from gradviz.cli.run.python import start_path_at
from gradviz.notebook import registry, syntax
from gradviz.source.cells import Cell
from gradviz.tracebacks import hide_tracer_frames


class HeadlessShell(InteractiveShell):
    """Stands in for the extension. The whole run is traced, so its magics only run their cells."""

    def __init__(self, **options: Any) -> None:
        InteractiveShell.__init__(self, **options)
        self._running: list[Cell] = []
        self.input_transformers_cleanup.append(self._rewrite)
        self.events.register("pre_run_cell", self._before_cell)
        self.events.register("post_run_cell", self._after_cell)
        self.register_magic_function(self._magic, "line_cell", "gradtrace")
        assert self.extension_manager is not None
        self.extension_manager.loaded.add("gradviz")

    def error_from(self, text: str, cell_id: str | None, *, counts: bool) -> BaseException | None:
        result: ExecutionResult = InteractiveShell.run_cell(self, text, store_history=counts, cell_id=cell_id)
        return result.error_in_exec if result.error_before_exec is None else result.error_before_exec

    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib` asks for an event loop, and nothing here needs one."""

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        hide_tracer_frames(sys.exception())
        if not isinstance(sys.exception(), SystemExit):
            super().showtraceback(*args, **kwargs)

    def _showtraceback(self, kind: object, error: object, lines: list[str]) -> None:
        print(self.InteractiveTB.stb2text(lines), file=sys.stderr)

    def _rewrite(self, lines: list[str]) -> list[str]:
        if self._running:
            return lines
        lines = [f"# {line}" if _loads_gradviz(line) else line for line in lines]
        return syntax.rewrite(lines, traced_anyway=True)

    def _before_cell(self, info: ExecutionInfo) -> None:
        outer = self._running[-1] if self._running else None
        self._running.append(registry.register_starting(self, info, outer))

    def _after_cell(self, _: object) -> None:
        del self._running[-1:]

    def _magic(self, line: str, body: str | None = None) -> None:
        if body is not None:
            cell = registry.register_body(self, body, self._running[-1])
            exec(compile(cell.code, cell.filename, "exec"), self.user_global_ns, self.user_ns)


def _loads_gradviz(line: str) -> bool:
    return line.startswith(("%load_ext", "%reload_ext")) and line.partition("#")[0].split()[1:] == ["gradviz"]


def run_notebook(
    path: str, arguments: list[str], cells: list[CodeCell], survived: Callable[[BaseException], None]
) -> BaseException | None:
    """Returns the exception that ended the notebook. IPython has shown its traceback."""
    sys.argv = [path, *arguments]
    os.chdir(Path(path).absolute().parent)
    start_path_at("")
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    if not terminal.wants_colour(sys.stderr):
        config.InteractiveShell.colors = "nocolor"
    shell = HeadlessShell.instance(config=config)
    for cell in cells:
        error = shell.error_from(cell.text, cell.cell_id, counts=True)
        if isinstance(error, Exception) and "raises-exception" in cell.tags:
            survived(error)
        elif error is not None:
            return error
    return None
