"""The program that a command line names."""

from dataclasses import dataclass
from pathlib import Path

from gradviz.cli import notebooks
from gradviz.cli.status import CommandError

_BY_TORCHRUN = "`torchrun -m gradviz run` traces a job, and --verify runs it as one process"
_LAUNCHERS = {
    **dict.fromkeys(("python", "python3"), "gradviz runs it in its own Python"),
    **dict.fromkeys(("torchrun", "torch.distributed.run"), _BY_TORCHRUN),
}


@dataclass(frozen=True)
class Invocation:
    """`target` is a path, or with `as_module` a module's name. `cells` is set for a notebook."""

    target: str
    arguments: list[str]
    as_module: bool = False
    cells: list[notebooks.CodeCell] | None = None

    @classmethod
    def of(cls, words: list[str], *, as_module: bool = False) -> "Invocation":
        """Refuses what cannot be run, before any of it has."""
        if words[:1] == ["--"]:
            words = words[1:]
        if words[:1] == ["-m"]:
            words, as_module = words[1:], True
        if not words:
            raise CommandError("nothing to run: name a script, a notebook, or a module after -m")
        target, *arguments = words
        if target in _LAUNCHERS and not Path(target).exists():
            raise CommandError(f"name the program itself, without `{target}`; {_LAUNCHERS[target]}")
        if as_module:
            return cls(target, arguments, as_module=True)
        path = Path(target)
        if not path.is_dir():
            path.open("rb").close()
        cells = notebooks.code_cells(path, path.read_bytes()) if notebooks.is_notebook(target) else None
        return cls(target, arguments, cells=cells)
