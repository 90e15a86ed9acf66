"""A trace as static HTML, and as a page that holds the whole workbench.

Notebooks strip scripts, style sheets and SVG from untrusted output, so the static form uses none.
Text inherits the theme's colour; the accents are mid-tones that show on light and on dark.
"""

import re
from collections.abc import Iterable, Iterator
from html import escape

from gradviz.model import storage
from gradviz.model.comparison import Difference
from gradviz.model.findings import Finding
from gradviz.model.trace import TraceData, for_views
from gradviz.render import bundles, comparison
from gradviz.render.characters import visible
from gradviz.render.excerpts import Row, diff_rows, difference_rows, excerpt_rows
from gradviz.render.summary import SAFETY, explanation, remarks, verdict

_WIDTH = 110
_ACCENT = {
    "error": "#e5484d",
    "warning": "#b87400",
    "note": "#2f81d6",
    "related": "#2f81d6",
    "faint": "#808080",
    "added": "#2a9147",
    "removed": "#e5484d",
}
# nbconvert's style sheet gives `pre` the page's font, which would put the underlines out of line.
_LISTING = "font-family: monospace; font-size: 13px; white-space: pre; overflow: auto; margin: 8px 0"
_CODE = re.compile(r"`([^`]+)`")
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'wasm-unsafe-eval' blob:; worker-src blob:; "
    "style-src 'unsafe-inline'; img-src data: blob:; font-src data:; connect-src data: blob:"
)


def render_html(trace: TraceData) -> str:
    """The same diagnosis as the text form, as an HTML fragment."""
    if found := trace.comparison:
        parts = [part for each in comparison.differences(found) for part in _difference(each)]
    else:
        parts = [part for finding in trace.findings for part in _finding(finding, trace)]
    parts.append(_paragraph("gradviz", verdict(trace)))
    parts += [_paragraph(heading, remark) for heading, remark in remarks(trace)]
    return '<div class="gradviz-static" style="text-align: left">\n' + "\n".join(parts) + "\n</div>"


def render_page(trace: TraceData) -> str:
    """One file with every view. Its content security policy forbids any fetch from the network."""
    data = storage.encode(for_views(trace)).decode().replace("<", "\\u003c")
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>gradviz: {escape(verdict(trace))}</title>
</head>
<body>
<div id="gradviz-root"></div>
<noscript>{render_html(trace)}</noscript>
<script type="application/json" id="gradviz-trace">{data}</script>
<script type="module">{bundles.read(bundles.WORKBENCH)}</script>
</body>
</html>
"""


def _finding(finding: Finding, trace: TraceData) -> Iterator[str]:
    yield _opening(finding.severity, f"{finding.severity}[{visible(finding.kind)}]:", finding.title)
    yield _listing(excerpt_rows(finding, _WIDTH), culprit=finding.severity)
    yield from (_paragraph(topic, text) for topic, text in explanation(finding, trace))
    for fix in finding.fixes:
        yield _paragraph(f"fix ({SAFETY[fix.safety]})", fix.title, fix.effect)
        if fix.edits:
            yield _listing(diff_rows(fix))
    yield "</div>"


def _difference(difference: Difference) -> Iterator[str]:
    style = "note" if difference.is_rounding else "warning"
    yield _opening(style, f"{comparison.heading(difference)}:", difference.title)
    yield _listing(difference_rows(difference, _WIDTH), culprit=style)
    yield from (_paragraph("note", note) for note in difference.notes)
    yield "</div>"


def _opening(style: str, heading: str, title: str) -> str:
    return (
        f'<div style="border-left: 3px solid {_ACCENT[style]}; padding-left: 12px; margin: 8px 0 16px 0">\n'
        f'<p style="margin: 4px 0"><strong>{_accented(style, heading)} {_prose(title)}</strong></p>'
    )


def _paragraph(heading: str, *texts: str) -> str:
    body = "<br>".join(_prose(text) for text in texts if text)
    return f'<p style="margin: 4px 0"><strong>{heading}:</strong> {body}</p>'


def _prose(text: str) -> str:
    # Notebooks typeset text between dollar signs, but not across elements.
    markup = re.sub(r"[$\\]", r"<span>\g<0></span>", escape(visible(text.replace("\n", " "))))
    return _CODE.sub(r"<code>\1</code>", markup)


def _listing(rows: Iterable[Row], culprit: str = "error") -> str:
    lines = (
        "".join(_accented(culprit if style == "culprit" else style, text) for style, text in row)
        for row in rows
    )
    return f'<pre style="{_LISTING}">' + "\n".join(lines) + "</pre>"


def _accented(style: str, text: str) -> str:
    if style not in _ACCENT:
        return escape(text)
    return f'<span style="color: {_ACCENT[style]}">{escape(text)}</span>'
