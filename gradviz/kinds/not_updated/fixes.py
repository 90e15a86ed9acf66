"""Fixes that get a parameter into the optimizer, or its gradient to the step."""

import ast
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gradviz.analysis import naming, words
from gradviz.analysis.rewrites import updates
from gradviz.analysis.rewrites.locate import argument, call_at, step_after
from gradviz.analysis.rewrites.offer import changing, first_of, need, offers, require
from gradviz.kinds.not_updated.causes import Gap
from gradviz.kinds.not_updated.idle import Idle
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Document, Leaf, OptimizerRecord, Site
from gradviz.source import edits, names, order, scopes
from gradviz.source.edits import Patch
from gradviz.source.search import (
    applies,
    called,
    calls_in,
    following,
    index_of,
    involves,
    parts,
    reads,
    receiver,
    uncalled,
)
from gradviz.source.syntax import Span, statements

MAX_OWNERS = 6
_LEARNS = "These parameters are then trained like the others."


class Neglect(NamedTuple):
    """Parameters that are not updated. `site` is the line at fault, and `binding` one that hides them.

    `instead` is their model, if the optimizer holds another in its place.
    """

    leaves: list[Leaf]
    site: Site | None
    backward: Site
    optimizer: OptimizerRecord | None
    construction: Span | None
    binding: Span | None
    trained_modules: set[str]
    nearby: list[Document]
    instead: str | None
    cleared_at: Site | None


def for_neglect(gap: Gap, neglect: Neglect) -> tuple[Fix, ...]:
    attempts: dict[Gap, list[Callable[[Neglect], Fix]]] = {
        Gap.MISSING: [_register, _build_later, _exchange, _include, _add_group],
        Gap.WRONG_STEP: [_step_the_other],
        Gap.RECREATED: [_build_once],
        Gap.CLEARED: [lambda each: _clear_elsewhere(need(each.site), each.backward)],
        Gap.NO_STEP: [lambda each: _add_step(need(each.optimizer), each.backward)],
        Gap.REBOUND: [lambda each: updates.in_place(need(each.site))],
    }
    return offers(*(partial(attempt, neglect) for attempt in attempts.get(gap, [])), most=1)


def for_idle(idle: Idle) -> tuple[Fix, ...]:
    loss, step, patch = need(idle.loss), call_at(idle.update.site), Patch()
    require(called(step) == "step" and not step.arguments and not idle.before)
    if forgotten := uncalled(step.statement.block, "backward"):
        patch.wrap(forgotten, "", "()")
    else:
        variable = first_of(names.receivers(loss.site))
        require(step.statement in following(variable.statement))
        patch.insert_before(step.statement, f"{variable.text}.backward()")
    return (changing(patch, "Send the loss backward", "The step then has gradients to apply."),)


def _step_the_other(neglect: Neglect) -> Fix:
    """The optimizer goes by the name under which its gradients are cleared."""
    step, clearing, patch = call_at(need(neglect.site)), call_at(need(neglect.cleared_at)), Patch()
    is_an_optimizer = need(neglect.cleared_at).passes_through("Optimizer.zero_grad")
    name = (
        receiver(clearing)
        if is_an_optimizer and clearing.scope is step.scope
        else need(neglect.optimizer).name
    )
    require(
        called(step) == "step" and not step.arguments and (is_an_optimizer or (name or "").isidentifier())
    )
    require(step.statement in following(call_at(neglect.backward).statement))
    require(not (neglect.optimizer and neglect.optimizer.needs_closure))
    patch.replace(step, f"{name}.step()")
    return changing(patch, f"Step {words.code(need(name))}", _LEARNS)


def _exchange(neglect: Neglect) -> Fix:
    given, model, patch = argument(need(neglect.construction)), need(neglect.instead), Patch()
    require(called(given) == "parameters" and model.isidentifier() and given.scope is given.tree.root)
    require(_is_bound_before(model, given, neglect.nearby))
    patch.replace(given, f"{model}.parameters()")
    return changing(patch, f"Make the optimizer from {words.code(model)}", _LEARNS)


def _is_bound_before(name: str, use: Span, nearby: list[Document]) -> bool:
    defined = first_of(names.bindings(name, nearby))
    if defined.document is not use.document:
        return defined.document in scopes.sharing_globals(use.document)
    return defined.node.lineno < use.node.lineno


def _register(neglect: Neglect) -> Fix:
    binding, patch = need(neglect.binding), Patch()
    attribute = "self." + names.last_word(names.stored_in(binding)[0].text)
    inside = statements(binding.document, binding.owner)
    value = need(first_of(each for each in inside if _binds(each, attribute)).part("value"))
    nn = "nn" if "nn" in index_of(binding.document).variables else "torch.nn"
    if applies(value, Trait.CAST) and calls_in([value], "Parameter"):
        inner = need(value.part("func", "value"))
        require(called(inner) == "Parameter")
        patch.append(argument(inner), edits.source(value).removeprefix(edits.source(inner)))
        patch.unwrap(value, inner)
    elif isinstance(value.node, ast.List | ast.ListComp | ast.Dict | ast.DictComp):
        layers = all(leaf.name and not leaf.name.endswith("]") for leaf in neglect.leaves)
        require(all(leaf.fits_container for leaf in neglect.leaves))
        shape = "Dict" if isinstance(value.node, ast.Dict | ast.DictComp) else "List"
        patch.wrap(value, f"{nn}.{'Module' if layers else 'Parameter'}{shape}(", ")")
    else:
        require(not any(leaf.is_parameter for leaf in neglect.leaves) and involves(value, Trait.FLAG_ONLY))
        patch.wrap(value, f"{nn}.Parameter(", ")")
    return changing(patch, f"Register {words.code(attribute)} with its module", _LEARNS)


def _binds(statement: Span, name: str) -> bool:
    return [statement.at(target).text for target in getattr(statement.node, "targets", ())] == [name]


def _build_later(neglect: Neglect) -> Fix:
    """The optimizer was given the right model, which changed afterwards."""
    model, built = receiver(argument(need(neglect.construction))), need(neglect.construction).statement
    prefixes = model + ".", model + "["
    require(model and all((leaf.name or "").startswith(prefixes) for leaf in neglect.leaves))
    outer = (span.statement.enclosing[-1] for span in naming.spans_of(neglect.backward))
    at_top = isinstance(built.scope, ast.Module)
    training = first_of(s for s in outer if s.scope is built.scope or (at_top and s.scope is s.tree.root))
    require(order.has_run(built, training if training.scope is built.scope else None))
    name, apart = names.targets(built)[0].text, built.document is not training.document
    before = [each for each in following(built) if apart or each.node.lineno < training.node.lineno]
    moved = [built, *(each for each in before if isinstance(each.node, ast.Assign) and reads(each, name))]
    require(len(moved) <= len(before) or apart)
    patch = Patch()
    for statement in moved:
        patch.delete(statement)
    patch.insert_before(training, "".join(map(edits.lines_of, moved)))
    return changing(patch, "Make the optimizer once the model is complete", _LEARNS)


def _owners(neglect: Neglect) -> list[str]:
    """Items for a list of the missing leaves: whole layers, where none of theirs is trained yet."""
    found: dict[str, None] = {}
    for leaf in neglect.leaves:
        layer = leaf.module.name if leaf.is_parameter and leaf.module else None
        whole = layer and leaf.name and leaf.name.startswith(layer) and layer not in neglect.trained_modules
        found[f"*{layer}.parameters()" if whole else need(leaf.name)] = None
    require(len(found) <= MAX_OWNERS)
    return list(found)


def _is_built_lazily(neglect: Neglect) -> bool:
    """A layer that the first forward pass makes does not exist yet where the optimizer is built."""
    layers = [leaf.module.name for leaf in neglect.leaves if leaf.module and leaf.module.name]
    bound = (each for layer in layers for each in names.bindings(layer, neglect.nearby))
    return any(each.function_name == "forward" for each in bound)


def _include(neglect: Neglect) -> Fix:
    given, patch = argument(need(neglect.construction)), Patch()
    require(not neglect.instead and not any(isinstance(part.node, ast.Dict) for part in parts(given)))
    nearby = naming.documents_near(neglect.backward, [given.document])
    require(not _is_built_lazily(neglect))
    in_method = names.first_word(receiver(given) or given.text) == "self"
    owners = [re.sub(r"\w+", "self", each, count=1) if in_method else each for each in _owners(neglect)]
    for owner in owners:
        word = names.first_word(owner.lstrip("*").removeprefix("self."))
        require(_is_bound_before(word, given, nearby))
    patch.wrap(given, "[*", f", {', '.join(owners)}]")
    return changing(patch, "Give them to the optimizer", _LEARNS)


def _add_group(neglect: Neglect) -> Fix:
    """Works wherever the optimizer was made, but a scheduler would not know the new group."""
    name, owners, patch = need(need(neglect.optimizer).name), _owners(neglect), Patch()
    require(need(neglect.optimizer).is_torchs)  # a wrapper may not pass the group on, or fill in its settings
    training = first_of(reversed(naming.spans_of(neglect.backward))).statement.enclosing[-1]
    nearby = naming.documents_near(neglect.backward)
    for root in {names.first_word(each.lstrip("*")) for each in (name, *owners)}:
        bound = list(names.bindings(root, nearby))
        require(any(each.scope is each.tree.root for each in bound))
        require(not any(map(training.contains, bound)))
    require(not _is_built_lazily(neglect))
    require(not any("lr_scheduler" in index_of(document).words for document in nearby))
    patch.insert_before(training, f'{name}.add_param_group({{"params": [{", ".join(owners)}]}})')
    return changing(patch, "Give them to the optimizer", _LEARNS)


def _build_once(neglect: Neglect) -> Fix:
    call, patch = call_at(need(neglect.site)), Patch()
    methods = (node for node in need(call.owner).body if isinstance(node, ast.FunctionDef))
    init = first_of(method for method in methods if method.name == "__init__")
    nodes = list(ast.walk(call.scope))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self"}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    require(called(call)[:1].isupper() and not any(part.text in local for part in parts(call)))
    word = names.last_word(next((each.text for each in names.assigned_to(call)), called(call).lower()))
    patch.insert_after(call.at(init.body[-1]), f"self.{word} = {edits.source(call)}")
    if _binds(call.statement, f"self.{word}"):
        patch.delete(call.statement)
    else:
        patch.replace(call, f"self.{word}")
    return changing(patch, "Make it once, in `__init__`", _LEARNS)


def _clear_elsewhere(clearing_site: Site, backward_site: Site) -> Fix:
    clearing, backward, patch = call_at(clearing_site).statement, call_at(backward_site).statement, Patch()
    require(calls_in([clearing], "zero_grad") and isinstance(clearing.node, ast.Expr))
    patch.delete(clearing)
    if clearing in following(backward):
        patch.insert_before(backward, edits.lines_of(clearing))
    else:
        patch.insert_after(need(step_after(clearing)), edits.lines_of(clearing))
    effect = "The step then has gradients to apply."
    return changing(patch, "Clear the gradients where none is waiting", effect)


def _add_step(record: OptimizerRecord, backward_site: Site) -> Fix:
    require(not record.needs_closure)
    optimizer, backward, patch = need(record.name), call_at(backward_site).statement, Patch()
    if forgotten := uncalled(following(backward), "step"):
        patch.wrap(forgotten, "", "()")
    else:
        cleared = map(receiver, calls_in(backward.block, "zero_grad"))
        local = next((each for each in cleared if names.last_word(each) == names.last_word(optimizer)), None)
        require(local or optimizer.isidentifier())
        # The step that is there may be a scheduler's, which must come second.
        step, other = f"{local or optimizer}.step()", step_after(backward)
        (patch.insert_before if other else patch.insert_after)(other or backward, step)
        if local is None:
            patch.insert_before(backward, f"{optimizer}.zero_grad()")
    return changing(patch, "Take the step", "The gradients are then applied.")
