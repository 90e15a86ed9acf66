"""Finds `module.requires_grad = False`, which sets an attribute that nothing reads."""

import ast

from gradviz.analysis import naming
from gradviz.model.facts import Update
from gradviz.source import names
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
