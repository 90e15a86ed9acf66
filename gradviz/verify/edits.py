"""Makes a fix's edits in a text, unless the text has changed since the trace."""

import io
import tokenize
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from gradviz.model.places import Edit, Fix
from gradviz.render.summary import document
from gradviz.source.edits import digest


class CannotApply(ValueError):
    """The edits do not fit the source as it is now."""


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """The text of one cell or file after its edits. It keeps its own line endings."""
    lines = _lines(text)
    ceiling = len(lines) + 1
    ordered = sorted(edits, key=lambda edit: edit.start, reverse=True)
    for edit in ordered:
        _check(edit, lines, ceiling)
        endings = (line[len(line.rstrip("\r\n")) :] for line in reversed(lines[: edit.stop - 1]))
        newline = next(filter(None, endings), "\n")
        replacement = "".join(line + newline for line in _bare_lines(edit.text))
        if not lines[edit.stop - 2].endswith(("\n", "\r")):
            replacement = replacement.removesuffix(newline)
        lines[edit.start - 1 : edit.stop - 1] = [replacement]
        ceiling = edit.start
    digests = _digests(text)
    if stale := next((edit for edit in ordered if edit.digest and edit.digest not in digests), None):
        raise CannotApply(f"{document(stale)} has changed since the trace, outside the lines to be edited")
    return "".join(lines)


def edited_files(fix: Fix) -> dict[Path, str]:
    """The new text of each file that the fix edits. Nothing is written."""
    by_file = defaultdict(list)
    for edit in fix.edits:
        if edit.file is not None:
            by_file[Path(edit.file)].append(edit)
    return {path: apply_edits(read_source(path)[0], edits) for path, edits in by_file.items()}


def read_source(path: Path) -> tuple[str, str]:
    """A Python file's text, with its line endings as they are, and its encoding."""
    try:
        content = path.read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        return content.decode(encoding), encoding
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise CannotApply(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _check(edit: Edit, lines: list[str], ceiling: int) -> None:
    expected = _bare_lines(edit.original)
    if edit.start < 1 or not expected or len(expected) != edit.stop - edit.start:
        raise CannotApply(f"the edit at line {edit.start} of {document(edit)} does not say what it replaces")
    if edit.stop > ceiling and ceiling <= len(lines):
        raise CannotApply(f"two edits overlap at line {ceiling} of {document(edit)}")
    for number, was in enumerate(expected, edit.start):
        now = lines[number - 1].rstrip("\r\n") if number <= len(lines) else None
        if now != was:
            found = "is gone" if now is None else f"is now `{now.strip()}`" if now.strip() else "is now blank"
            if now is not None and now.strip() == was.strip():
                found = "has different spacing now"
            raise CannotApply(
                f"{document(edit)} has changed since the trace: line {number} was `{was.strip()}` and {found}"
            )


def _digests(text: str) -> set[str]:
    """Python and IPython change line endings, and add or drop the last one, before a trace sees the text."""
    plain = io.StringIO(text, newline=None).read()
    forms = {text, plain, plain + "\n", plain.rstrip("\n")}
    return {digest(form) for form in forms}


def _lines(text: str) -> list[str]:
    """Lines as Python counts them; `splitlines` would also break at a form feed."""
    return io.StringIO(text, newline="").readlines()


def _bare_lines(text: str) -> list[str]:
    return [line.rstrip("\r\n") for line in _lines(text)]
