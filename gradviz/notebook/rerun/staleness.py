"""Why a live object would keep a fix from working. Each reason completes a sentence about its variable."""

import ast
from collections.abc import Mapping, Set

from gradviz import operators
from gradviz.analysis.words import code
from gradviz.model.contents import Contents
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.notebook.rerun.carried import Carried
from gradviz.source.names import last_word
from gradviz.verify.cells.effects import statements_of

IN_PLACE = "is changed in place each time that a later cell runs"


def of_contents(held: Contents, old: Set[tuple[str, str]]) -> str | None:
    """`old` are the definitions that the fix replaces. A module is reloaded where it is."""
    if outdated := sorted(name for _, name in held.definitions & old if name):
        return f"has the old code of {code(outdated[0])}"
    if held.is_nonfinite:
        return "holds NaN or Inf"
    return "has been used, and would go on from where it stopped" if held.is_used_up else None


def of_changes(name: str, held: Contents, changes: Carried, is_training: bool) -> str | None:
    """Training is meant to go on from the weights that it left, and `of_graphs` judges a carried state."""
    is_module = any(not defined for _, defined in held.definitions)
    is_plain = not (held.parameters or held.stepped or held.graphs or is_module)
    if is_plain and (name in changes.written or (held.memory and name in changes.shifted)):
        return IN_PLACE
    if name in changes.counted or (name in changes.rebound and (is_plain or not is_training)):
        return "is changed each time that a later cell runs"
    return None


def of_parameters(name: str, live: Mapping[str, Contents], renewed: Set[str], is_wanted: bool) -> str | None:
    """An optimizer goes on stepping the parameters that it was made with."""
    stepped = live[name].stepped
    if not stepped:
        return None
    owners = [other for other, held in live.items() if not stepped.isdisjoint(held.parameters)]
    if is_wanted and not owners:
        return "holds the parameters of an earlier model"
    return next((f"holds the parameters of the old {code(each)}" for each in owners if each in renewed), None)


def of_graphs(name: str, held: Contents, reader: str, finding: Finding) -> str | None:
    """Any model may keep its last result, so an attribute counts only if it is known to carry a graph on."""
    is_carried = any(place.role == "carried" for place in finding.related)
    carriers = set(map(last_word, finding.names)) if is_carried else set()
    for path in held.graphs:
        if (path == name or last_word(path) in carriers) and not _detaches_first(reader, last_word(path)):
            return "still holds the old graph" + ("" if path == name else f", in {code(path)}")
    return None


def _detaches_first(text: str, word: str) -> bool:
    """Whether a loop in this cell opens by detaching the variable, as one of the fixes does."""
    loops = (
        node for top in statements_of(text) for node in ast.walk(top) if isinstance(node, ast.For | ast.While)
    )
    for loop in loops:
        for statement in loop.body:
            words = (getattr(node, "attr", "") for node in ast.walk(statement))
            if not isinstance(statement, ast.Assign) or not any(
                operators.operator(w).has(Trait.DETACHES) for w in words
            ):
                break
            if last_word(ast.unparse(statement.targets[0])) == word:
                return True
    return False
