"""Where a trace came from, kept so that its code can be run again on request."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gradviz.model.findings import Finding
from gradviz.model.places import Edit, Fix, Place
from gradviz.verify.program import Execution, Program

Origin = Callable[[Finding, Fix], Program]
"""Gives the code that is needed to try a fix."""

_blocks = itertools.count()
# A script may change directory later on, and would do so again from there.
_first_directory = "."
with suppress(OSError):
    _first_directory = str(Path.cwd())


def of_cells(
    history: Sequence[Execution],
    variables: Mapping[str, object],
    ignore: tuple[str, ...] = (),
    block: int | None = None,
) -> Origin:
    """The last of `history` is the traced cell, and `variables` are the kernel's."""
    history = tuple(history)

    def origin(finding: Finding, fix: Fix) -> Program:
        from gradviz.capture.contents import survey
        from gradviz.verify.cells.needed import needed_cells

        places: list[Place | Edit] = [finding.culprit, *fix.edits]
        data = [name for name, held in survey(variables, with_values=False).items() if held.is_data]
        cells = needed_cells(history, {place.cell for place in places if place.cell is not None}, data)
        directory = cells[0].directory if cells[0].directory and Path(cells[0].directory).is_dir() else None
        return Program(cells=cells, directory=directory or str(Path.cwd()), ignore=ignore, block=block)

    return origin


def of_block_in_script(ignore: tuple[str, ...]) -> Origin | None:
    """Called by each `gradviz.trace()`. None if Python was not started on a file or a module."""
    main = sys.modules.get("__main__")
    script, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if script is None or script.startswith("<"):
        return None
    program = Program(
        script=str(Path(_first_directory, script)),
        module=spec.name.removesuffix(".__main__") if spec and spec.name != "__main__" else None,
        arguments=tuple(sys.argv[1:]),
        directory=_first_directory,
        ignore=ignore,
        block=next(_blocks),
    )
    return lambda finding, fix: program
