"""Lays out a finding's source lines with labelled marks beneath them, and its fixes as diffs."""

import difflib
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradviz.model.comparison import Difference
from gradviz.model.findings import Finding
from gradviz.model.places import Edit, Fix, Place
from gradviz.render.characters import clip, columns, visible, wrap
from gradviz.render.summary import context, document, location, package_location

Style = Literal["plain", "faint", "culprit", "related", "added", "removed"]
Row = list[tuple[Style, str]]

_BEFORE_THE_CULPRIT = frozenset({"created", "saved"})
_MERE_STEPS = frozenset({"backward", "freed", "step", "left"})
"""How a library gets from these lines to torch tells nothing."""
_WIDEST_GUTTER = 28
_NARROWEST_LABEL = 32
_LEAD_IN = 16
_INSIDE = "    "


class _Mark(NamedTuple):
    place: Place
    label: str
    role: str | None
    style: Style


def excerpt_rows(finding: Finding, width: int) -> list[Row]:
    """Each line once, in the order of the story: what was saved, the culprit, then what followed."""
    related = [_Mark(place, place.label, place.role, "related") for place in finding.related]
    marks = [mark for mark in related if mark.role in _BEFORE_THE_CULPRIT]
    marks.append(_Mark(finding.culprit, finding.label, None, "culprit"))
    return _marked_rows(marks + [mark for mark in related if mark.role not in _BEFORE_THE_CULPRIT], width)


def difference_rows(difference: Difference, width: int) -> list[Row]:
    """The line at which two runs part, after A's if that is another."""
    marks = [_Mark(difference.other_place, "in A", None, "related")] if difference.other_place else []
    marks.append(_Mark(difference.place, f"in {difference.run}", None, "culprit"))
    return _marked_rows(marks, width) if difference.place.line is not None else []


def _marked_rows(all_marks: list[_Mark], width: int) -> list[Row]:
    lines = _marks_by_line(all_marks)
    locations = [visible(location(marks[0].place)) for marks in lines]
    gutter = max(map(columns, locations)) + 4
    stacked = gutter > _WIDEST_GUTTER
    if stacked:
        gutter = 4
    rows: list[Row] = []
    for where, marks in zip(locations, lines, strict=True):
        first, *others = _line_rows(marks, width - gutter)
        if stacked:
            rows += [[("faint", where)], [("plain", " " * gutter), *first]]
        else:
            rows.append([("faint", where), ("plain", " " * (gutter - columns(where))), *first])
        rows += [[("plain", " " * gutter), *row] for row in others]
    return rows


def diff_rows(fix: Fix) -> list[Row]:
    return [row for edit in fix.edits for row in _edit_rows(edit)]


def _marks_by_line(marks: list[_Mark]) -> list[list[_Mark]]:
    lines: dict[object, list[_Mark]] = {}
    for mark in marks:
        place = mark.place
        lines.setdefault((place.file, place.cell, place.line, place.source), []).append(mark)
    return list(lines.values())


def _line_rows(marks: list[_Mark], width: int) -> Iterator[Row]:
    source = marks[0].place.source
    if not source.strip():
        for mark in marks:
            label = mark.label or mark.role or "the source is not available"
            yield from _rows(mark.style, wrap(label, width))
    else:
        by_span: dict[tuple[int, int], list[_Mark]] = {}
        for mark in marks:
            by_span.setdefault(_span(mark.place), []).append(mark)
        shown = None
        for (start, stop), sharing in by_span.items():
            text, offset, length = _window(source, start, stop, width)
            if text != shown:
                yield [("plain", shown := text)]
            yield from _mark_rows(sharing, offset, length, width)
    for detail in dict.fromkeys(filter(None, (context(m.place) for m in marks if m.role not in _MERE_STEPS))):
        yield from _rows("faint", wrap(detail, width))
    seen = set()
    for mark in sorted(marks, key=lambda mark: mark.style != "culprit"):
        if (line := mark.place.inside) and line not in seen:
            seen.add(line)
            place = Place(source=line.source, column=line.column, end_column=line.end_column)
            yield from _rows("faint", wrap(package_location(line) + ":", width))
            for row in _line_rows(
                [_Mark(place, mark.label if len(seen) > 1 else "", None, mark.style)], width - len(_INSIDE)
            ):
                yield [("plain", _INSIDE), *row]


def _span(place: Place) -> tuple[int, int]:
    """The span kept within the code on the line; all of that code where the columns are unknown."""
    first, last = len(place.source) - len(place.source.lstrip()), len(place.source.rstrip())
    start = min(max(place.column or 0, first), last - 1)
    return start, max(min(place.end_column or last, last), start + 1)


def _window(source: str, start: int, stop: int, width: int) -> tuple[str, int, int]:
    """The part of the line that fits, and the span's offset and length in it, in columns."""
    before, span, after = (
        visible(part) for part in (source[:start].lstrip(), source[start:stop], source[stop:].rstrip())
    )
    too_long = columns(before + span + after) > width
    if too_long and columns(before + span) >= width and columns(before) > _LEAD_IN:
        before = "…" + clip(before[::-1], _LEAD_IN)[::-1]
    text = before + span + after
    if columns(text) > width:
        text = clip(text, width - 1) + "…"
    offset = columns(before)
    return text, offset, max(min(columns(span), columns(text) - offset), 1)


def _mark_rows(sharing: list[_Mark], offset: int, length: int, width: int) -> Iterator[Row]:
    """One underline for the marks that share a span, with each label on a row of its own."""
    culprit = any(mark.style == "culprit" for mark in sharing)
    underline: Row = [("plain", " " * offset)]
    underline.append(("culprit", "^" * length) if culprit else ("related", "-" * length))
    labels = {mark.label: mark.style for mark in sharing if mark.label}
    labels = labels or {mark.role: "related" for mark in sharing if mark.role}
    needed = min(max(map(columns, labels), default=0), _NARROWEST_LABEL)
    beside = bool(labels) and offset + length + 1 + needed <= width
    indent = offset + length + 1 if beside else max(min(offset, width - needed), 0)
    rows: list[Row] = [
        [("plain", " " * indent), (style, line)]
        for label, style in labels.items()
        for line in wrap(label, width - indent)
    ]
    if beside:
        underline += [("plain", " "), rows.pop(0)[-1]]
    yield underline
    yield from rows


def _rows(style: Style, lines: list[str], prefix: str = "") -> list[Row]:
    return [[(style, prefix + line)] for line in lines]


def _edit_rows(edit: Edit) -> Iterator[Row]:
    old, new = _lines(edit.original), _lines(edit.text)
    for group in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(2):
        yield [("faint", visible(f"@@ {document(edit)}, line {edit.start + group[0][1]} @@"))]
        for tag, old_start, old_stop, new_start, new_stop in group:
            if tag == "equal":
                yield from _rows("plain", old[old_start:old_stop], prefix="  ")
            else:
                yield from _rows("removed", old[old_start:old_stop], prefix="- ")
                yield from _rows("added", new[new_start:new_stop], prefix="+ ")


def _lines(text: str) -> list[str]:
    """Split as Python does; `str.splitlines` also splits at form feeds inside a line."""
    lines = re.split(r"\r\n|\r|\n", text)
    return [visible(line) for line in (lines if lines[-1] else lines[:-1])]
