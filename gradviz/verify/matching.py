"""Recognises a finding in another run, where its id and line number may differ."""

import io
import tokenize
from contextlib import suppress

from gradviz.model.findings import Finding
from gradviz.model.places import Fix, Place
from gradviz.source import comments
from gradviz.verify.results import Replay


def reproduction(finding: Finding, run: Replay) -> Finding | None:
    """The run's own form of the finding. One made without tracing may blame another line."""
    alike = [each for each in (*run.findings, *run.hidden) if each.kind == finding.kind]
    for matches in (_same_line, _share_evidence):
        if found := next((each for each in alike if matches(each, finding)), None):
            return found
    return next((each for each in alike if run.error and each.severity == finding.severity == "error"), None)


def survivor(finding: Finding, fix: Fix, before: Replay, after: Replay) -> Finding | None:
    """The finding as it appears after the fix, ignored or not."""
    others = [each for each in (*before.findings, *before.hidden) if each is not finding]
    repeats = [place for place in finding.related if place.role in ("repeated", "carried")]
    for each in (*after.findings, *after.hidden):
        if each.kind != finding.kind or (each.severity == "note" and finding.severity != "note"):
            continue
        # A fix that mends one instance of a cause leaves the next as the culprit.
        if _line_of(each.culprit) in map(_line_of, (finding.culprit, *repeats)):
            return each
        rewritten = _is_replaced(finding, fix) and _is_written(each, fix)
        if (rewritten or _share_evidence(each, finding)) and not any(_same_line(each, o) for o in others):
            return each
    return None


def remaining(fix: Fix, before: Replay, after: Replay) -> tuple[list[Finding], list[Finding]]:
    """The errors and warnings after the fix: those that are new, and those that were there before."""
    silenced = [each for each in after.hidden if _is_silenced(each, fix)]
    alarms = [each for each in (*after.findings, *silenced) if each.severity != "note"]
    old = [each for each in alarms if any(_same_line(each, known) for known in before.findings)]
    return [each for each in alarms if each not in old], old


def _same_line(one: Finding, other: Finding) -> bool:
    return one.kind == other.kind and _line_of(one.culprit) == _line_of(other.culprit)


def _line_of(place: Place) -> tuple[object, ...]:
    return place.file, place.cell, place.function, _tokens(place.source)


def _tokens(line: str) -> list[str]:
    """The line without its comment. It may be a part of a statement, and end in the middle."""
    tokens = []
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(line.strip()).readline):
            if token.type != tokenize.COMMENT and token.string:
                tokens.append(token.string)
    return tokens


def _share_evidence(one: Finding, other: Finding) -> bool:
    return not set(one.names).isdisjoint(other.names)


def _is_replaced(finding: Finding, fix: Fix) -> bool:
    return any(finding.culprit.source in edit.original.splitlines() for edit in fix.edits)


def _is_written(finding: Finding, fix: Fix) -> bool:
    return any(finding.culprit.source in edit.text.splitlines() for edit in fix.edits)


def _is_silenced(finding: Finding, fix: Fix) -> bool:
    """Whether the fix, and not the user, wrote the comment that hides it."""
    return (
        comments.ignores(finding.culprit.source, finding.kind)
        and _is_written(finding, fix)
        and not any(comments.ignores(edit.original, finding.kind) for edit in fix.edits)
    )
