"""Tells when an optimizer holds one model, and its loss is for another."""

import re
from itertools import takewhile
from typing import NamedTuple

from gradviz.analysis import naming
from gradviz.kinds.not_updated.causes import Usage
from gradviz.model.records import Document, Leaf
from gradviz.source import names
from gradviz.source.syntax import Span

_PART = re.compile(r"\.?[^.[]+|\[.*?\]")


class Model(NamedTuple):
    path: str
    made_at: Span | None


def mixed_up(missing: list[Leaf], usage: Usage, nearby: list[Document]) -> tuple[Model, Model] | None:
    """The model that gets the gradients, and the one that is stepped with none of its own."""
    held = [use.leaf for use in usage.misstep.leaves] if usage.misstep else []
    used, stepped = _model(missing, nearby), _model(held, nearby)
    return (used, stepped) if used and stepped and used.path != stepped.path else None


def _model(leaves: list[Leaf], nearby: list[Document]) -> Model | None:
    paths = [_PART.findall((leaf.module and leaf.module.name) or "") for leaf in leaves]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    path = "".join(parts[0] for parts in shared)
    return Model(path, _making(leaves[0], path, nearby)) if path else None


def _making(leaf: Leaf, path: str, nearby: list[Document]) -> Span | None:
    """Where a model was seen being built, or else where its variable was last bound."""
    if leaf.site is not None and any(frame.code.co_name == "__init__" for frame in leaf.site.library):
        outside = (span for span in naming.spans_of(leaf.site) if span.function_name != "__init__")
        return next(filter(names.assigned_to, outside), None)
    bound = names.bindings(path, nearby) if path.isidentifier() else ()
    return next((each for each in bound if path in [target.text for target in names.targets(each)]), None)
