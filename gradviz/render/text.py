"""A trace as a compiler would report it."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradviz.model.comparison import Difference
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.trace import TraceData
from gradviz.render import comparison
from gradviz.render.characters import columns, visible, wrap
from gradviz.render.excerpts import Row, diff_rows, difference_rows, excerpt_rows
from gradviz.render.summary import SAFETY, explanation, is_all_clear, remarks, verdict

WIDTH = 110
_NARROWEST = 60
_ANSI = {
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "clear": "1;32",
    "strong": "1",
    "faint": "2",
    "related": "34",
    "added": "32",
    "removed": "31",
}


def render_text(trace: TraceData, *, colour: bool = False, width: int = WIDTH) -> str:
    """The findings, then the verdict with whatever qualifies it. `colour` adds ANSI codes."""
    page = _Page(colour, max(width, _NARROWEST))
    if found := trace.comparison:
        blocks = [*map(page.difference, comparison.differences(found))]
    else:
        blocks = [page.finding(finding, trace) for finding in trace.findings]
    blocks.append(page.ending(trace))
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks)


def render_headline(finding: Finding, *, colour: bool = False) -> str:
    return _Page(colour, WIDTH).headline(finding)


def render_fix(fix: Fix, *, colour: bool = False) -> str:
    return "\n".join(line.rstrip() for line in _Page(colour, WIDTH).fix(fix))


@dataclass(frozen=True)
class _Page:
    colour: bool
    width: int

    def headline(self, finding: Finding) -> str:
        # Never wrapped, so that a search of a log finds the whole sentence.
        heading = self.paint(finding.severity, f"{finding.severity}[{visible(finding.kind)}]:")
        return f"{heading} {self.paint('strong', visible(finding.title))}"

    def finding(self, finding: Finding, trace: TraceData) -> Iterator[str]:
        yield self.headline(finding)
        yield ""
        for row in excerpt_rows(finding, self.width - 2):
            yield "  " + self.row(row, culprit=finding.severity)
        yield ""
        for topic, text in explanation(finding, trace):
            yield from self.paragraph(f"  {topic}", text)
        for fix in finding.fixes:
            yield ""
            yield from self.fix(fix)

    def fix(self, fix: Fix) -> Iterator[str]:
        yield from self.paragraph(f"  fix ({SAFETY[fix.safety]})", fix.title, hang=4)
        if fix.effect:
            yield from (f"    {line}" for line in wrap(fix.effect, self.width - 4))
        yield from (f"    {self.row(row)}" for row in diff_rows(fix))

    def difference(self, difference: Difference) -> Iterator[str]:
        style = "note" if difference.is_rounding else "warning"
        heading = self.paint(style, f"{comparison.heading(difference)}:")
        yield f"{heading} {self.paint('strong', visible(difference.title))}"
        if rows := difference_rows(difference, self.width - 2):
            yield from ("", *("  " + self.row(row, culprit=style) for row in rows), "")
        for note in difference.notes:
            yield from self.paragraph("  note", note)

    def ending(self, trace: TraceData) -> Iterator[str]:
        yield from self.paragraph(
            "gradviz", verdict(trace), style="clear" if is_all_clear(trace) else "strong"
        )
        for heading, remark in remarks(trace):
            yield from self.paragraph(f"  {heading}", remark, hang=4)

    def paragraph(self, heading: str, text: str, *, style: str = "strong", hang: int = 0) -> Iterator[str]:
        """`heading: text`, with later lines indented by `hang`, or else under the start of the text."""
        lead = columns(heading) + 2
        indent = hang or lead
        first, *others = wrap(text, self.width - lead)
        yield f"{self.paint(style, heading + ':')} {first}"
        if others:
            yield from (" " * indent + line for line in wrap(" ".join(others), self.width - indent))

    def row(self, row: Row, culprit: str = "error") -> str:
        return "".join(self.paint(culprit if style == "culprit" else style, text) for style, text in row)

    def paint(self, style: str, text: str) -> str:
        return f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if self.colour and style in _ANSI else text
