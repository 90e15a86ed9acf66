"""Finds, words and edits an optimizer's settings, above all its learning rate."""

import ast
from collections.abc import Iterable

from gradviz.analysis import settings, words
from gradviz.analysis.constructions import TORCH_OPTIMIZERS, optimizer_construction
from gradviz.analysis.progress import Kick
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.model.places import Fix
from gradviz.model.records import Leaf
from gradviz.model.training import Objective
from gradviz.source import names
from gradviz.source.edits import Patch
from gradviz.source.search import keyword
from gradviz.source.syntax import Span

USUAL_MOVE = 0.03
LEAST_CUT = 10


def in_use(leaves: Iterable[Leaf]) -> str | None:
    optimizer = next((leaf.optimizer for leaf in leaves if leaf.optimizer), None)
    if optimizer is None or "lr" not in optimizer.settings:
        return None
    owner, rate = words.code(optimizer.name or optimizer.kind), words.number(optimizer.settings["lr"])
    return f"{owner} has a learning rate of {rate}"


def construction(objective: Objective) -> Span | None:
    return objective.optimizer and optimizer_construction(objective.optimizer, objective.site)


def written(objective: Objective, key: str, value: object) -> Span | None:
    """The constant in the source from which a setting has this value."""
    if (call := construction(objective)) is None or objective.optimizer is None:
        return None
    given = keyword(call, key)
    if key == "lr" and objective.optimizer.kind in TORCH_OPTIMIZERS and len(call.arguments) > 1:
        given = call.arguments[1]
    if given is not None and isinstance(given.node, ast.Name):
        bound = list(names.bindings(given.text, [given.document]))
        given = bound[0].part("value") if len(bound) == 1 else given
    is_constant = given is not None and isinstance(given.node, ast.Constant)
    found = [given] if given and is_constant else settings.given_as(key, objective.site)
    matching = [each for each in found if getattr(each.node, "value", None) == value]
    return matching[0] if len(matching) == 1 else None


def describe(kick: Kick) -> str:
    rate = "" if kick.rate is None else f", at a learning rate of {words.number(kick.rate)},"
    return f"step {kick.step}{rate} changed the largest weight by {words.rounded(kick.move)} times its size"


def suggested(kick: Kick) -> str | None:
    """The rate at which that step would have been of the usual size."""
    return f"{kick.rate * min(USUAL_MOVE / kick.move, 1 / LEAST_CUT):.1g}" if kick.rate else None


def advice(kick: Kick) -> str:
    rate = suggested(kick)
    return "lower the learning rate" + (
        f"; about {rate} would move the weights by a few percent" if rate else ""
    )


def lower(objective: Objective, kick: Kick) -> Fix:
    """Only a first step tells the right rate: later ones start from weights that are already wrong."""
    require(kick.step <= objective.sampled[0] + 2)
    patch, rate = Patch(), need(suggested(kick))
    patch.replace(need(written(objective, "lr", kick.rate)), rate)
    effect = "The number is an estimate from the size of one step, and Verify can try it."
    return changing(patch, f"Lower the learning rate to {rate}", effect)
