"""Finds `module.requires_grad = False`, which sets an attribute that nothing reads."""

import ast

from gradviz.analysis import naming
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.model.facts import Update
from gradviz.model.places import Fix
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import is_constant
from gradviz.source.syntax import Span


def assignment(module: str, update: Update) -> Span | None:
    """The one statement that can have marked the module. A flag that a class keeps for itself is none."""
    nearby = naming.documents_near(update.site, update.optimizer.documents if update.optimizer else ())
    found = {
        each: owner.text
        for each in names.bindings("requires_grad", nearby)
        if isinstance(each.node, ast.Assign) and is_constant(each.part("value"), False)
        for target in names.targets(each)
        if (owner := target.part("value")) and owner.text != "self"
    }
    named = [each for each, owner in found.items() if names.last_word(owner) == names.last_word(module)]
    return (named or list(found))[0] if len(named or found) == 1 else None


def call_instead(statement: Span, update: Update) -> Fix:
    """Backward raises if nothing is left to train."""
    require(len(names.targets(statement)) == 1)
    require(any(use.has_gradient and not use.leaf.marked_frozen for use in update.leaves))
    patch = Patch()
    patch.replace(
        statement, f"{edits.source(need(names.targets(statement)[0].part('value')))}.requires_grad_(False)"
    )
    return changing(patch, "Freeze its parameters", "They then get no gradient, and stay as they are.")
