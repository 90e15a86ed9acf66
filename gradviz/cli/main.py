"""The `gradviz` command's arguments."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gradviz import __version__
from gradviz.cli import terminal
from gradviz.cli.invocation import Invocation
from gradviz.cli.run import command as run
from gradviz.cli.status import BAD_INPUT, BROKEN_PIPE, FINDINGS, INTERRUPTED, CommandError
from gradviz.model.storage import TraceFileError

_PROGRAM = "(SCRIPT | NOTEBOOK | -m MODULE) [ARGS ...]"
_TRACE = "a trace, or a folder with one per rank"


def main(arguments: Sequence[str] | None = None) -> int:
    given = parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        if given.command != "run":
            return _read_trace(given)
        kinds = tuple(kind for listed in given.ignore for kind in listed.split(","))
        options = run.Options(given.save, kinds, given.stop, given.strict, given.deep, given.light)
        program = Invocation.of(given.program, as_module=given.module)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (CommandError, TraceFileError, OSError) as error:
        terminal.say(sys.stderr, terminal.describe(error))
        return BAD_INPUT
    # Outside the handlers, because the program's exceptions are its own.
    return run.run(program, options)


def _read_trace(given: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imported late, to keep graphviz and the like out of the programs that `gradviz run` starts.
    from gradviz.cli import report
    from gradviz.cli.fix import command as fix

    if given.command == "report":
        return report.report(given.trace, given.format)
    if given.command == "compare":
        return report.compare(given.a, given.b, given.format)
    program = Invocation.of(given.program) if given.program else None
    options = fix.Options(given.finding, given.fix, given.verify, given.timeout, given.write)
    try:
        return fix.fix(given.trace, program, options)
    except KeyboardInterrupt:
        terminal.say(sys.stderr, "interrupted")
        return INTERRUPTED


def parse(arguments: list[str]) -> argparse.Namespace:
    """argparse cannot take options after one positional argument and then leave a whole command alone."""
    if arguments[:1] == ["fix"] and "--" in arguments:
        end = arguments.index("--")
        return _parser().parse_args(arguments[:end], argparse.Namespace(program=arguments[end + 1 :]))
    return _parser().parse_args(arguments, argparse.Namespace(program=[]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradviz", description="An autograd debugger for PyTorch.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"gradviz {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> Callable[..., argparse.Action]:
        added = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        if name in ("report", "fix"):
            added.add_argument("trace", type=Path, metavar="PATH", help=_TRACE)
        return added.add_argument

    summary = "Run a script, module or notebook, and write its diagnosis to stderr."
    add = command("run", summary, f"gradviz run [OPTIONS] {_PROGRAM}")
    add("--save", metavar="PATH", help="keep the trace in this file; under torchrun, in this folder")
    add("--strict", action="store_true", help=f"exit with {FINDINGS} after an error, warning or missed check")
    add("--stop", action="store_true", help="raise gradviz.Stopped at the first error finding")
    add("--light", action="store_true", help="for long runs: after the first steps, mostly summaries")
    add("--deep", action="store_true", help="also record steps, and experiment on copies of them")
    add("--ignore", action="append", default=[], metavar="KIND", help="count this kind but do not report it")
    add("-m", dest="module", action="store_true", help="the program is a module's name")
    add("program", nargs=argparse.REMAINDER, help="the program, then its own arguments")

    add = command("report", "Print a saved trace, or the merge of a folder of ranks.")
    add("--format", choices=("text", "json", "html", "dot", "svg"), default="text", help="default: text")

    add = command("compare", "Print what differs between two saved runs, and where they part.")
    add("a", type=Path, metavar="A", help=_TRACE)
    add("b", type=Path, metavar="B", help="the run to set against it")
    add("--format", choices=("text", "json", "html"), default="text", help="default: text")

    summary = "Show a finding's fix as a diff. Nothing is run or written unless you ask."
    add = command("fix", summary, f"gradviz fix PATH [OPTIONS] [-- {_PROGRAM}]")
    add("--finding", type=int, metavar="N", help="from 1; default: the first with an edit")
    add("--fix", type=int, metavar="N", help="from 1; default: its first with an edit")
    add("--verify", action="store_true", help="run the program after -- without and with the fix")
    add("--timeout", type=float, metavar="SECONDS", help="for each run of --verify")
    add("--write", action="store_true", help="edit the files; with --verify, only if it works")
    return parser
