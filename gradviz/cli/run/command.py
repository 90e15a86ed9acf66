"""Joins the program, its recording and the saved file, and ends as the program would have."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradviz import api
from gradviz.cli import terminal
from gradviz.cli.invocation import Invocation
from gradviz.cli.run import python
from gradviz.cli.run.autosave import Autosave
from gradviz.cli.run.recording import Recording
from gradviz.cli.status import FINDINGS, CommandError, is_failing
from gradviz.model.endings import status_after
from gradviz.ranks import folders
from gradviz.ranks.process import Process
from gradviz.render.summary import location, unchecked
from gradviz.tracebacks import hide_tracer_frames


@dataclass(frozen=True)
class Options:
    save: str | None
    ignore: tuple[str, ...]
    stop: bool
    strict: bool
    deep: bool = False
    light: bool = False

    def __post_init__(self) -> None:
        from gradviz.diagnosis import Diagnosis

        if self.deep and self.light:
            raise CommandError("give --light or --deep, not both")
        if self.save is not None and self.save.lower().endswith((".py", ".ipynb")):
            raise CommandError(f"--save {self.save} would overwrite code: name the trace, then the program")
        try:
            Diagnosis(self.ignore)
        except ValueError as error:
            raise CommandError(str(error)) from None


def run(program: Invocation, options: Options) -> int:
    stderr = sys.stderr  # the program may redirect it
    process = Process.from_environment(os.environ)
    name = program.target if program.as_module else str(Path(program.target).absolute())
    recording = Recording(
        name, process, stop=options.stop, light=options.light, deep=options.deep, ignore=options.ignore
    )
    autosave = None
    if options.save is not None:
        autosave = Autosave(
            folders.destination(options.save, process), recording.snapshot, partial(terminal.say, stderr)
        )
        autosave.open()
    announced: set[str] = set()

    def on_findings() -> None:
        """Errors are told at once, because the full diagnosis may be hours away."""
        if autosave is not None:
            autosave.save()
        for finding in recording.snapshot().findings:
            if finding.severity == "error" and finding.id not in announced:
                announced.add(finding.id)
                rank = "" if finding.rank is None else f"rank {finding.rank}, "
                terminal.say(stderr, f"{rank}{location(finding.culprit)}: ", finding)

    recording.on_findings = on_findings
    api.remember(recording.snapshot, None, recording.recorded)
    error = _execute(program, recording)
    if recording.is_in_forked_child:
        return _end_like_python(error)
    if autosave is not None:
        autosave.close()
    trace = recording.snapshot()
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        stderr.write(f"\n{terminal.diagnosis_for(stderr, trace)}\n")
        stderr.flush()
    if options.strict and status_after(error) == "finished" and is_failing(trace):
        if unchecked(trace):
            terminal.say(stderr, "--strict fails a run that was not checked in full")
        return FINDINGS
    return _end_like_python(error)


def _execute(program: Invocation, recording: Recording) -> BaseException | None:
    """Runs the program to its end, and shows the traceback if it has one."""
    error, shown = None, False
    recording.start()
    try:
        if program.cells is not None:
            from gradviz.cli.run.notebook import run_notebook

            error = run_notebook(program.target, program.arguments, program.cells, recording.note_survived)
            shown = True
        elif program.as_module:
            python.run_module(program.target, program.arguments)
        else:
            python.run_script(program.target, program.arguments)
        if program.cells is None:
            python.wait_for_threads()
    except BaseException as raised:
        error = raised
    recording.finish(error)
    if error is not None and not shown and not isinstance(error, SystemExit):
        hide_tracer_frames(error)
        first = error.__traceback__
        # Our frames are left when the program has none of its own, because it did not compile.
        if isinstance(error, SyntaxError) and first and first.tb_frame.f_code is _execute.__code__:
            error.__traceback__ = None
        sys.excepthook(type(error), error, error.__traceback__)
    return error


def _end_like_python(error: BaseException | None) -> int:
    """The interpreter knows best what an exception means for the status; an interrupt dies by its signal."""
    if error is None:
        return 0
    sys.excepthook = lambda *_: None
    raise error
