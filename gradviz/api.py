"""The public API. Torch, IPython and the widget libraries are imported only by what needs them."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from gradviz.model import storage
from gradviz.model.comparison import ComparisonData
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData, carrying
from gradviz.opening import open_session
from gradviz.render.rows import layer_rows
from gradviz.render.summary import verdict
from gradviz.render.text import render_text
from gradviz.tracebacks import hide_tracer_frames
from gradviz.verify.origin import Origin, of_block_in_script
from gradviz.verify.results import Verification

if TYPE_CHECKING:
    from gradviz.capture.replay import Recording, Step
    from gradviz.notebook.widget import TraceWidget

Recorded = Callable[[], "Step | None"]


class Trace:
    """What gradviz saw in one run. It can be read at any time, also while the run goes on.

    Get one from `gradviz.trace`, `gradviz.last` or `gradviz.load`.
    """

    def __init__(
        self,
        snapshot: Callable[[], TraceData],
        origin: Origin | None = None,
        recorded: Recorded | None = None,
    ) -> None:
        self._snapshot = snapshot
        self._origin = origin
        self._recorded = recorded

    @property
    def findings(self) -> list[Finding]:
        """The findings, worst first; among equals, the root cause first."""
        return list(self._snapshot().findings)

    @property
    def recording(self) -> "Recording":
        """The step of the first error or warning, or else the latest. LookupError unless the trace is deep.

        `recording["scores"]` and `recording.grad("scores")` give copies, by name or by module path.
        """
        step = self._step()
        from gradviz.capture.replay import Recording

        return Recording(step)

    def _step(self) -> "Step":
        if self._recorded is None or (step := self._recorded()) is None:
            raise LookupError(
                "no step was recorded: that takes `--deep` or `trace(deep=True)` and a training step, "
                "and a saved trace holds none"
            )
        return step

    def layers(self) -> list[dict[str, Any]]:
        """The numbers of the Gradients view, a row for each layer and step, as `pandas.DataFrame` takes them.

        What was not measured is None. What was NaN or Inf is NaN, and the row's `nonfinite` says so.
        """
        return layer_rows(self._snapshot())

    def to_dict(self) -> dict[str, Any]:
        """The whole trace as plain JSON data."""
        return storage.to_json_data(self._snapshot())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace, all or nothing, to a file that by convention ends in `.gradtrace`."""
        storage.save(self._snapshot(), Path(path))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the form that the file's ending names.

        `.html` is one self-contained page with every view. `.dot` and `.svg` hold the graph of the
        first finding that has one, or else of an ordinary step; `.svg` needs Graphviz's `dot` program.
        `.py`, for a deep trace, is a program that needs only torch and raises on the first fault.
        Some of your data goes with it: in the program, or in a `.pt` file beside it.
        """
        from gradviz.render.exports import EXPORTS

        target = Path(path)
        if target.suffix.lower() == ".py":
            program, *data = self._step().export(target)
            where = f"reads from {data[0]}" if data else "holds"
            print(f"gradviz: wrote {program}, which {where} some of your data", file=sys.stderr)
            return
        render = EXPORTS.get(target.suffix.lower().removeprefix("."))
        if render is None:
            raise ValueError(f"cannot export {target}: its name must end in .html, .dot, .svg or .py")
        storage.write_atomically(target, render(self._snapshot()).encode())

    def verify(
        self, fix: Fix | None = None, *, timeout: float = 120.0, skip: Iterable[int] = ()
    ) -> Verification:
        """Run the traced code again in a scratch process, without a fix and then with it.

        Your variables stay as they are, and what Python and torch write goes to a scratch folder. Other side
        effects happen again. `fix` is one of a finding's `fixes`, by default the first with edits. `timeout`
        is in seconds, for each run. `skip` gives the execution counts of cells to leave out.
        """
        from gradviz.verify.console import verify_aloud

        if self._origin is None:
            raise ValueError(
                "there is no code to run again: only a trace that this process made "
                "of a cell, a script or a module can be verified"
            )
        return verify_aloud(self.findings, self._origin, fix, timeout, set(skip))

    def widget(self) -> "TraceWidget":
        """A new ipywidget with every view, live while the trace runs. Its `selection` can be observed."""
        from gradviz.notebook.widget import TraceWidget

        return TraceWidget(self._snapshot)

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, object], dict[str, object]]:
        from gradviz.notebook.output import rich_display

        return rich_display(self._snapshot, self._origin)

    def __str__(self) -> str:
        return render_text(self._snapshot())

    def __repr__(self) -> str:
        return f"<gradviz.Trace: {verdict(self._snapshot())}>"


class Comparison:
    """What differs between two runs, and where they part. Get one from `gradviz.compare`."""

    def __init__(self, found: ComparisonData) -> None:
        self._found = found
        carrier = carrying(found)
        self._shown = Trace(lambda: carrier)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data. Its `first` is None where no difference was seen."""
        return storage.to_json_data(self._found)

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, object], dict[str, object]]:
        return self._shown._repr_mimebundle_()

    def __str__(self) -> str:
        return str(self._shown)

    def __repr__(self) -> str:
        return f"<gradviz.Comparison: {self._found.verdict}>"


class Tracing(AbstractContextManager[Trace, None]):
    """A class, because a generator would add its frames to the user's traceback."""

    def __init__(
        self,
        snapshot: Callable[[], TraceData],
        start: Callable[[], None],
        finish: Callable[[BaseException | None], None],
        origin: Origin | None,
        recorded: Recorded | None = None,
    ) -> None:
        self._recorded = recorded
        self._snapshot, self._start, self._finish, self._origin = snapshot, start, finish, origin
        self._entered = False

    def __enter__(self) -> Trace:
        if self._entered:
            raise RuntimeError("this trace has been used; call gradviz.trace() again for a new one")
        self._entered = True
        current = remember(self._snapshot, self._origin, self._recorded)
        self._start()
        return current

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._finish(error)
        hide_tracer_frames(error)


_latest: Trace | None = None


def remember(
    snapshot: Callable[[], TraceData], origin: Origin | None = None, recorded: Recorded | None = None
) -> Trace:
    """Make this the trace that `last` returns. Every entry point calls it."""
    global _latest
    _latest = Trace(snapshot, origin, recorded)
    return _latest


def trace(
    *, stop: bool = False, light: bool = False, deep: bool = False, ignore: str | Iterable[str] = ()
) -> AbstractContextManager[Trace, None]:
    """Trace the code in a `with` block. Its results and exceptions are those of an untraced run.

    With `stop`, raise `gradviz.Stopped` at the first error, before the optimizer writes bad values.
    With `light`, trace the first steps in full, and later ones only now and then or after a sign of trouble.
    With `deep`, also record steps, and experiment on copies of them.
    `ignore` names kinds of finding to count but not report; an unknown kind is a ValueError.
    """
    kinds = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    session = open_session(stop=stop, light=light, deep=deep, ignore=kinds)
    return Tracing(session.snapshot, session.start, session.finish, _origin_of_block(kinds), session.recorded)


def _origin_of_block(ignore: tuple[str, ...]) -> Origin | None:
    if "IPython" in sys.modules:
        from gradviz.notebook import extension

        if origin := extension.origin_of_block(ignore):
            return origin
    return of_block_in_script(ignore)


def last() -> Trace:
    """The most recent trace in this process, from any entry point. LookupError if there is none."""
    if _latest is None:
        raise LookupError("nothing has been traced yet: use %%gradtrace or `with gradviz.trace():` first")
    return _latest


def load(path: str | os.PathLike[str]) -> Trace:
    """Read a saved trace, without importing torch.

    Raises `gradviz.TraceFileError` if the file is not a trace that this version can read.
    """
    data = storage.load(Path(path))
    return Trace(lambda: data)


def compare(a: Trace | str | os.PathLike[str], b: Trace | str | os.PathLike[str]) -> Comparison:
    """Compare two traces, or the files of two. Two deep traces give the first operation that differs."""
    from gradviz import comparing

    if strange := [each for each in (a, b) if not isinstance(each, Trace | str | os.PathLike)]:
        raise TypeError(
            f"compare takes two traces, or the paths of saved ones, not {type(strange[0]).__name__}"
        )
    first, second = ((each if isinstance(each, Trace) else load(each))._snapshot() for each in (a, b))
    ours, theirs = (None if isinstance(each, Trace) else os.fspath(each) for each in (a, b))
    return Comparison(comparing.compare(first, second, (ours, theirs)))
