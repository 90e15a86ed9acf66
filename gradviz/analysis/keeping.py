"""Finds the line at which a variable is given the tensors that it keeps."""

import ast
from collections.abc import Iterable

from gradviz.analysis import naming
from gradviz.model.operators import Trait
from gradviz.model.records import Document, Value
from gradviz.source import names
from gradviz.source.search import applies, calls_of, parts, reads, receiver
from gradviz.source.syntax import Span


def statement_that_stores(value: Value, holder: str, documents: Iterable[Document] = ()) -> Span | None:
    """The statement that puts tensors like this one into a variable."""
    site, word = value.site, names.last_word(holder)
    for span in naming.spans_of(site):
        if names.stored_as(word, span.statement):
            return span.statement
    nearby = naming.documents_near(site, documents)
    appends = (call for document in nearby for call in calls_of("append", document))
    in_lambdas = (c for c in appends if isinstance(c.scope, ast.Lambda) and names.stored_as(word, c))
    found, kept = [*names.bindings(word, nearby), *in_lambdas], naming.assigned_at(site)
    ranks = {s: (names.is_fresh_start(s), s.loop is None, not _keeps_graph(s, kept)) for s in found}
    return min(ranks, key=ranks.__getitem__, default=None)


def _keeps_graph(store: Span, variables: set[str]) -> bool:
    """Whether a statement reads one of these tensors other than to take its numbers."""
    calls = (part for part in parts(store) if not (applies(part, Trait.TO_FLOAT) and receiver(part)))
    strips = [call for call in calls if applies(call, Trait.GIVES_NUMBERS, Trait.DETACHES)]
    stripped = {part.node for strip in strips for part in parts(strip)}
    return any(read.node not in stripped for name in variables for read in reads(store, name))
