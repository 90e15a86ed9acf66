"""Chooses a fix and shows it; then verifies it and writes it, each only if asked."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradviz.cli import notebooks, terminal
from gradviz.cli.fix import files, verification
from gradviz.cli.invocation import Invocation
from gradviz.cli.status import NOT_FIXED, CommandError
from gradviz.model import storage
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData
from gradviz.ranks import folders
from gradviz.render.characters import visible
from gradviz.render.summary import unchecked
from gradviz.render.text import render_fix, render_headline
from gradviz.verify.edits import CannotApply


@dataclass(frozen=True)
class Options:
    """`finding` and `fix` count from 1."""

    finding: int | None
    fix: int | None
    verify: bool
    timeout: float | None
    write: bool


def fix(path: Path, program: Invocation | None, options: Options) -> int:
    trace = folders.load_file_or_folder(path)
    if options.verify and program is None:
        raise CommandError(f"--verify runs only a program that you name: add `-- {_example(trace)} ARGS`")
    if not trace.findings:
        terminal.say(sys.stdout, "nothing to fix: the trace has no findings")
        for heading, gap in unchecked(trace):
            terminal.say(sys.stdout, f"{heading}: {gap}")
        return 0
    editable = [any(fix.edits for fix in finding.fixes) for finding in trace.findings]
    finding = trace.findings[_choose(options.finding, editable, "finding", "the trace")]
    colour = terminal.wants_colour(sys.stdout)
    print(render_headline(finding, colour=colour), end="\n\n")
    index = _choose(options.fix, [bool(fix.edits) for fix in finding.fixes], "fix", "this finding")
    chosen = finding.fixes[index] if finding.fixes else None
    if chosen is not None:
        print(render_fix(chosen, colour=colour), end="\n\n")
    _list_others(trace, finding, index)
    if chosen is None or not chosen.edits:
        terminal.say(sys.stderr, "there is no edit to make; `gradviz report` shows the advice")
        return NOT_FIXED

    contents = _contents(chosen, trace, program, write=options.write)
    if options.verify and program is not None:
        if not verification.is_resolved(program, trace, finding, chosen, options.timeout):
            terminal.say(sys.stdout, "nothing was written")
            return NOT_FIXED
        contents = _contents(chosen, trace, program, write=options.write)  # minutes may have passed
    for file, content in contents.items():
        if options.write:
            storage.write_atomically(file, content)
        terminal.say(sys.stdout, f"wrote {file}" if options.write else f"--write would edit {file}")
    return 0


def _contents(fix: Fix, trace: TraceData, program: Invocation | None, *, write: bool) -> dict[Path, bytes]:
    names = [program.target if program else "", trace.program or ""]
    notebook = next(map(Path, filter(notebooks.is_notebook, names)), None)
    try:
        contents = files.new_contents(fix, notebook)
    except CannotApply as refusal:
        raise CommandError(f"{refusal}; trace it again") from None
    named = [] if program is None or program.as_module else [Path(program.target).resolve().parent]
    for file in contents if write else ():
        files.check_may_write(file, [Path.cwd(), *named])
    return contents


def _choose(number: int | None, editable: Sequence[bool], noun: str, owner: str) -> int:
    if number is None:
        return editable.index(True) if any(editable) else 0
    if not 1 <= number <= len(editable):
        raise CommandError(f"there is no {noun} {number}: {owner} has {len(editable)}")
    return number - 1


def _list_others(trace: TraceData, chosen: Finding, fix_index: int) -> None:
    others = [f"--fix {i + 1}: {fix.title}" for i, fix in enumerate(chosen.fixes) if i != fix_index]
    others += [
        f"--finding {n}: {each.title}" for n, each in enumerate(trace.findings, 1) if each is not chosen
    ]
    if others:
        print(*(f"  {visible(other)}" for other in others), sep="\n", end="\n\n")
    sys.stdout.flush()


def _example(trace: TraceData) -> str:
    name = trace.program or "PROGRAM"
    is_module = trace.program is not None and not Path(name).is_absolute()
    return shlex.join(["-m", name] if is_module else [name])
