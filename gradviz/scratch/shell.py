"""The IPython shell in which a scratch process runs cells."""

import os
from contextlib import suppress
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gradviz.cli.run.notebook import HeadlessShell
from gradviz.scratch.overlay import Overlay
from gradviz.verify.cells.magics import is_skipped, without_wrappers
from gradviz.verify.program import Execution


class ScratchShell(HeadlessShell):
    def __init__(self, overlay: Overlay) -> None:
        super().__init__(config=Config({"HistoryManager": {"enabled": False}}))
        self._overlay = overlay

    def replay(self, cell: Execution) -> BaseException | None:
        """Runs the cell under its own number, so that findings name it as the user knows it."""
        if cell.directory is not None:
            with suppress(OSError):
                os.chdir(cell.directory)
        self.execution_count = cell.count or 0
        return self.error_from(without_wrappers(cell.text), cell.cell_id, counts=cell.count is not None)

    def system(self, cmd: str) -> None:
        """`!command` has done its work on the disk already."""

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if is_skipped(magic_name, line):
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name != "gradtrace" and is_skipped(magic_name, line):
            return None
        return InteractiveShell.run_cell_magic(self, magic_name, line, cell)

    def safe_execfile(self, fname: Any, *where: Any, **options: Any) -> None:
        """`%run` reads its file without importing it."""
        if code := self._overlay.code_of(str(fname)):
            exec(code, *where)
        else:
            InteractiveShell.safe_execfile(self, fname, *where, **options)

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        """Nobody would read it."""
