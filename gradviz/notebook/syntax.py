"""The magic's arguments, and how a cell that begins with it is rewritten."""

import difflib
import re
import textwrap
from dataclasses import dataclass
from itertools import takewhile

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

USAGE = """\
usage: %%gradtrace [--stop] [--light | --deep] [--ignore KIND]...
       %gradtrace [on [--stop] [--light | --deep] [--ignore KIND]... | off]"""

_MAGIC_LINE = re.compile(r"%%gradtrace(\s.*)?", re.DOTALL)
_COMMENTS = re.compile(r"\A(?:[ \t]*(?:#.*)?\r?\n)*")
_TIME_LINE = re.compile(r"%%time(\s|$)")

_parser = MagicArgumentParser(prog="gradtrace")
_parser.add_argument("switch", nargs="?")
_parser.add_argument("--stop", action="store_true")
_tier = _parser.add_mutually_exclusive_group()
_tier.add_argument("--light", action="store_true")
_tier.add_argument("--deep", action="store_true")
_parser.add_argument("--ignore", action="append", default=[])


@dataclass(frozen=True)
class Options:
    stop: bool = False
    ignore: tuple[str, ...] = ()
    deep: bool = False
    light: bool = False


def asks_for_help(line: str) -> bool:
    return not {"-h", "--help"}.isdisjoint(line.partition("#")[0].split())


def parse_cell_arguments(line: str) -> Options:
    switch, options = _parse(line)
    if switch in ("on", "off"):
        raise _usage_error(f"`{switch}` belongs to the line magic: %gradtrace {switch}")
    if switch is not None:
        raise _usage_error(f"unrecognized arguments: {switch}")
    return options


def parse_line_arguments(line: str) -> tuple[str | None, Options]:
    switch, options = _parse(line)
    if switch not in (None, "on", "off"):
        raise _usage_error(f"expected `on` or `off`, not {switch!r}")
    if switch != "on" and options != Options():
        raise _usage_error("--stop, --light, --deep and --ignore go with %%gradtrace or %gradtrace on")
    return switch, options


def requested_options(cell: str) -> Options | None:
    """The options of a cell that `rewrite` turns into an ordinary one; None for any other cell."""
    first, _, body = _below_comments(cell).lstrip().partition("\n")
    match = _MAGIC_LINE.fullmatch(first)
    if match is None or not body.strip() or _is_cell_magic(body.lstrip()):
        return None
    try:
        return parse_cell_arguments(match[1] or "")
    except UsageError:
        return None


def asks_for_trace(cell: str) -> bool:
    return any(
        map(_MAGIC_LINE.fullmatch, takewhile(_is_cell_magic, _below_comments(cell).lstrip().splitlines()))
    )


def rewrite(lines: list[str], *, traced_anyway: bool) -> list[str]:
    """Turn the magic's line into a comment, so that IPython runs the cell as it runs any other.

    A magic that ran the body itself would shift its line numbers and break top-level `await`.
    Cells left alone reach the registered magic, which also reports bad arguments.
    """
    cell = "".join(lines)
    if requested_options(cell) is not None:
        at = cell.removesuffix(_below_comments(cell)).count("\n")
        body = textwrap.dedent("".join(lines[at + 1 :]))
        return [*lines[:at], f"# {lines[at]}", *body.splitlines(keepends=True)]
    # IPython refuses a cell magic without a body before the magic can see its arguments.
    if _MAGIC_LINE.fullmatch(cell) and asks_for_help(lines[0]):
        return ["%gradtrace --help\n"]
    if len(lines) < 2:
        return lines
    # %%time compiles its body under a name that has no source, so our magic has to be the inner one.
    if _MAGIC_LINE.fullmatch(lines[0]) and _TIME_LINE.match(lines[1]):
        return [lines[1], lines[0], *lines[2:]]
    if traced_anyway and _TIME_LINE.match(lines[0]) and not asks_for_trace(cell):
        return [lines[0], "%%gradtrace\n", *lines[1:]]
    return lines


def _below_comments(cell: str) -> str:
    """IPython wants a cell magic on the very first line, and a comment above it does no harm."""
    return _COMMENTS.sub("", cell, count=1)


def _is_cell_magic(line: str) -> bool:
    return line.startswith("%%")


def _parse(line: str) -> tuple[str | None, Options]:
    try:
        arguments = _parser.parse_argstring(line.partition("#")[0])
    except (UsageError, ValueError) as error:
        raise _usage_error(str(error)) from None
    kinds = tuple(kind for listed in arguments.ignore for kind in listed.strip("'\"").split(","))
    for kind in kinds:
        _check_kind(kind)
    return arguments.switch, Options(arguments.stop, kinds, arguments.deep, arguments.light)


def _check_kind(kind: str) -> None:
    from gradviz.kinds import KINDS

    if kind not in KINDS:
        close = difflib.get_close_matches(kind, KINDS, n=1)
        advice = f"did you mean {close[0]}?" if close else f"the kinds are {', '.join(KINDS)}"
        raise _usage_error(f"unknown kind {kind!r}; {advice}")


def _usage_error(problem: str) -> UsageError:
    return UsageError(f"{problem}\n{USAGE}")
