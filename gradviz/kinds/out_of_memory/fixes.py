"""The one edit that is sure: a loop that only evaluates can run without a graph."""

import ast
import textwrap
from functools import cache

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites.offer import need, require, safe
from gradviz.kinds.out_of_memory.causes import Evaluation, starts_a_pass
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.source import edits, flow
from gradviz.source.search import called, parts
from gradviz.source.syntax import Span

_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await)
_BRANCHES = (ast.If, ast.IfExp, ast.Try, ast.Match)


def without_graph(found: Evaluation) -> tuple[Fix, ...]:
    """A whole turn of the loop must have run with no backward, and no other turn may take another way."""
    require(found.in_eval_mode and not found.is_in_doubt and found.repeats > 1)
    spans = naming.spans_of(found.first.site)
    outer = spans[spans.index(need(found.call)) :]
    loop = need(next((each.loop for each in outer if each.loop), None))
    require(
        isinstance(loop.node, ast.For) and not starts_a_pass(loop, naming.documents_near(found.first.site))
    )
    require(_is_plain(loop) and _has_run_whole(loop, found))
    require(not any(loop in flow.loops_around(site) for site in found.trained))

    patch, body = edits.Patch(), textwrap.indent(edits.lines_of(loop), edits.indent_unit(loop.document))
    patch.replace_lines(loop, loop, f"with torch.no_grad():\n{body}")
    effect = (
        f"The loop gives the same numbers, and holds {words.size_in_bytes(found.frees)} less at this point."
    )
    return (safe(patch, "Evaluate under `no_grad`", effect),)


def _has_run_whole(loop: Span, found: Evaluation) -> bool:
    """The model can also repeat within one turn, whose rest may train in code that is not in sight."""
    body = [loop.at(node) for node in getattr(loop.node, "body", ())]

    def line_in_loop(site: Site) -> int | None:
        spans = naming.spans_of(site)
        return next((each.node.lineno for each in body if any(map(each.contains, spans))), None)

    line_of = cache(line_in_loop)
    lines = [line for call in found.calls if (line := line_of(call.site))]
    later = (each for each in body if each.node.lineno > (line_of(found.first.site) or 0))
    callees = {called(part) for each in later for part in parts(each) if isinstance(part.node, ast.Call)}
    return lines != sorted(lines) or callees <= {"append", "print"}


def _is_plain(loop: Span) -> bool:
    """A generator would leave gradients off for its caller, and indenting would change a long string."""
    if any(isinstance(node, _BRANCHES + _SUSPENDS) for node in ast.walk(loop.node)):
        return False
    texts = (part.node for part in parts(loop) if isinstance(part.node, ast.Constant | ast.JoinedStr))
    return all(node.lineno == node.end_lineno for node in texts)
