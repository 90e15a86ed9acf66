"""Makes a fix's edits in a text, unless the text has changed since the trace."""

import io
import re
import tokenize
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from pathlib import Path

from gradviz.model.places import Edit, Fix
from gradviz.render.summary import document
from gradviz.source.edits import digest

Pieces = Sequence[int | str]
"""An edited text, character by character: the index of one that the old text had, or a new one."""

_CHARACTER = re.compile(r"\r\n|.", re.DOTALL)


class CannotApply(ValueError):
    """The edits do not fit the source as it is now."""


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """The text of one cell or file after its edits. It keeps its own line endings."""
    return joined(text, pieces_after(text, edits))


def joined(text: str, pieces: Pieces) -> str:
    return "".join(piece if isinstance(piece, str) else text[piece] for piece in pieces)


def pieces_after(text: str, edits: Iterable[Edit]) -> Pieces:
    """Edits replace whole lines, but only the characters that differ count as new."""
    lines = _lines(text)
    starts, ceiling = [0, *accumulate(map(len, lines))], len(lines) + 1
    pieces: list[int | str] = [*range(len(text))]
    ordered = sorted(edits, key=lambda edit: edit.start, reverse=True)
    for edit in ordered:
        _check(edit, lines, ceiling)
        endings = (line[len(line.rstrip("\r\n")) :] for line in reversed(lines[: edit.stop - 1]))
        newline = next(filter(None, endings), "\n")
        start, stop = starts[edit.start - 1], starts[edit.stop - 1]
        old, new = _plain(text[start:stop]), "".join(line + "\n" for line in _bare_lines(edit.text))
        new = new if old.endswith("\n") else new.removesuffix("\n")
        at = [*(found.start() for found in _CHARACTER.finditer(text, start, stop)), stop]
        for tag, begin, end, new_begin, new_end in reversed(SequenceMatcher(None, old, new).get_opcodes()):
            if tag != "equal":
                pieces[at[begin] : at[end]] = new[new_begin:new_end].replace("\n", newline)
        ceiling = edit.start
    digests = _digests(text)
    if stale := next((edit for edit in ordered if edit.digest and edit.digest not in digests), None):
        raise CannotApply(f"{document(stale)} has changed since the trace, outside the lines to be edited")
    return pieces


def by_file(fix: Fix) -> dict[Path, list[Edit]]:
    grouped: dict[Path, list[Edit]] = {}
    for edit in fix.edits:
        if edit.file is not None:
            grouped.setdefault(Path(edit.file), []).append(edit)
    return grouped


def edited_files(fix: Fix) -> dict[Path, str]:
    """The new text of each file that the fix edits. Nothing is written."""
    return {path: apply_edits(read_source(path)[0], edits) for path, edits in by_file(fix).items()}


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
    plain = _plain(text)
    forms = {text, plain, plain + "\n", plain.rstrip("\n")}
    return {digest(form) for form in forms}


def _plain(text: str) -> str:
    return io.StringIO(text, newline=None).read()


def _lines(text: str) -> list[str]:
    """Lines as Python counts them; `splitlines` would also break at a form feed."""
    return io.StringIO(text, newline="").readlines()


def _bare_lines(text: str) -> list[str]:
    return [line.rstrip("\r\n") for line in _lines(text)]
