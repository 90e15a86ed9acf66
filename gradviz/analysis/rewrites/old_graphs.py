"""Fixes for a tensor that leads backward into the graph of an earlier step."""

import ast
import textwrap
from functools import partial

from gradviz.analysis import carriers, lineage, naming, words
from gradviz.analysis.carriers import Carrier
from gradviz.analysis.rewrites import recompute
from gradviz.analysis.rewrites.locate import call_at, step_after, stored_items
from gradviz.analysis.rewrites.offer import changing, first_of, need, offers, require, safe
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.places import Fix
from gradviz.model.records import MIXED, Holding, Leaf
from gradviz.source import edits, names
from gradviz.source.edits import NoEdit, Patch
from gradviz.source.search import (
    called,
    calls_in,
    following,
    is_argument,
    is_constant,
    keyword,
    parts,
    reads,
    receiver,
)
from gradviz.source.syntax import Span, span_of, statements

WINDOW = 4
MAX_NESTING = 16
_RESET = " Before you run this cell again, run the one that first sets the state, to drop its dead graph."


def for_carriers(backward: BackwardPass, found: list[Carrier]) -> tuple[Fix, ...]:
    if not carriers.is_remade(found[0], backward):
        detach, again = (partial(attempt, backward, found) for attempt in (_detach_once, _recompute))
        direct = _reached_directly(backward, found)
        if _would_starve(backward, direct):
            return offers(again)
        return offers(again, detach) if _stands_for_parameters(found, direct) else offers(detach, again)
    if carriers.is_running_total(found[0]):
        return offers(partial(_reset, backward, found[0]))
    if any(isinstance(span.statement.node, ast.Expr) for each in found for span in each.spans[:1]):
        return offers(partial(_detach_once, backward, found))  # it is put into a collection
    return offers(partial(_truncate, backward, found), partial(_train_across, backward, found))


def _truncate(backward: BackwardPass, found: list[Carrier]) -> Fix:
    patch = Patch()
    statement, lines = _detaching(backward, found)
    loop, outlives = statement.loop, _outlives_the_cell(statement, found)
    require(lines.split("\n")[0] not in [each.text for each in statement.block])
    # The failed run has left a dead graph in such a variable, which only a detach before its use gets rid of.
    early = loop is not None and outlives and _starts_as_tensor(backward, found)
    if early and loop is not None and isinstance(loop.node, ast.For | ast.While):
        patch.insert_before(loop.at(loop.node.body[0]), lines)
    else:
        stores = {span.statement for each in found for span in each.spans} & set(following(statement))
        last = max([step_after(statement) or statement, *stores], key=lambda span: span.node.lineno)
        patch.insert_after(_last_use(statement, found) or last, lines)
    extras = _tidy(backward, patch)
    title = f"Detach {carriers.listed(found)} between steps{extras}"
    effect = "The state's values carry on from batch to batch, and gradients stop at the boundary."
    return changing(patch, title, effect + (_RESET if outlives and not early else ""))


def _last_use(statement: Span, found: list[Carrier]) -> Span | None:
    """The line that stores plain variables, if nothing in the rest of the loop can need their graph."""
    stores = [span for each in found for span in each.spans[:1]]
    if len(stores) < len(found) or statement.parent != statement.loop:
        return None
    store = stores[0].statement
    if any(each.statement != store or not isinstance(each.node, ast.Name) for each in stores):
        return None
    if store not in statement.block or any(each.name != each.spans[0].text for each in found):
        return None
    functions = [each for each in statements(store.document) if isinstance(each.node, ast.FunctionDef)]
    users = [*following(store), *(each for each in functions if not each.contains(store))]
    free = (use for each in users for span in stores for use in reads(each, span.text))
    return None if any(use.scope is store.scope or not is_argument(use) for use in free) else store


def _outlives_the_cell(statement: Span, found: list[Carrier]) -> bool:
    """Whether running the cell again starts from the state that the failed run left."""
    loop = statement.loop
    known = (name for each in found for name in each.aliases)
    bound = (binding for name in known for binding in names.bindings(name, [statement.document]))
    return statement.document.cell is not None and all(loop and loop.contains(each) for each in bound)


def _starts_as_tensor(backward: BackwardPass, found: list[Carrier]) -> bool:
    nearby = naming.documents_near(backward.site)
    for carrier in found:
        starts = [each for each in names.bindings(carrier.name, nearby) if not reads(each, carrier.name)]
        is_set_up = any(each.scope is each.tree.root or each.function_name == "__init__" for each in starts)
        values = (each.at(names.value_of(each.node) or each.node) for each in starts)
        if not is_set_up or any(is_constant(part, None) for value in values for part in parts(value)):
            return False
    return True


def _train_across(backward: BackwardPass, found: list[Carrier]) -> Fix:
    require(all(each.site.is_like(backward.site) for each in backward.earlier if each.accumulates))
    statement, lines = _detaching(backward, found)
    call, step, loop = call_at(backward.site), need(step_after(statement)), need(statement.loop)
    require(call.statement == statement and called(call) == "backward" and statement.parent == loop)
    require(not any(span.statement in following(step) for each in found for span in each.spans))
    require(not any(each.value.op.in_place for each in found))  # later batches would overwrite what is saved
    optimizer = receiver(calls_in([step], "step")[0])
    require(isinstance(step.node, ast.Expr) and not reads(loop, "waiting") and not calls_in([call], "scale"))
    between = following(statement)[: following(statement).index(step) + 1]
    is_cleared = calls_in(statement.block[: statement.block.index(statement)], "zero_grad")
    clear = "" if is_cleared else f"{optimizer}.zero_grad()\n"
    update = "".join(map(edits.lines_of, between))
    body = f"{clear}(sum(waiting) / len(waiting)).backward()\n{update}{lines}waiting = []\n"
    indented = textwrap.indent(body, edits.indent_unit(statement.document))
    patch = Patch()
    outermost = [each for each in loop.enclosing if isinstance(each.node, ast.For | ast.While)][-1]
    patch.insert_before(outermost, "waiting = []")
    waiting = f"waiting.append({receiver(call)})\nif len(waiting) == {WINDOW}:\n{indented}"
    patch.replace_lines(statement, step, waiting)
    effect = (
        f"Gradients reach back up to {WINDOW} batches; there is one step for every {WINDOW}, "
        "with that much more memory, and the last few may be left over."
    )
    effect += _RESET if _outlives_the_cell(statement, found) else ""
    return changing(patch, f"Train across {WINDOW} batches at a time", effect)


def _detaching(backward: BackwardPass, found: list[Carrier]) -> tuple[Span, str]:
    """The innermost statement on the way to backward from which all carriers can be reached, and the code."""
    for frame in backward.site.frames:
        span = span_of(frame)
        if span is None or isinstance(span.scope, ast.Lambda):
            continue
        held = [_holding(each, span, frame.code) for each in found]
        if all(held):
            lines = (f"{each.name} = {_detached(each.name, each.nesting)}\n" for each in held if each)
            return span.statement, "".join(dict.fromkeys(lines))
    raise NoEdit


def _holding(carrier: Carrier, span: Span, code: object) -> Holding | None:
    at_top = isinstance(span.scope, ast.Module)
    for holding in carrier.value.holdings:
        is_global = holding.code is None and (at_top or not holding.name.isidentifier())
        if (holding.code is code or is_global) and "…" not in holding.name:
            return holding
    own = (target for target in carrier.spans if target.scope is span.scope)
    return next((Holding(target.text, (), None) for target in own if not carrier.value.holdings), None)


def _detached(name: str, nesting: tuple[str, ...]) -> str:
    require(len(nesting) <= MAX_NESTING)
    if not nesting:
        return f"{name}.detach()"
    if nesting == (MIXED,):
        return f"{name}.detach() if torch.is_tensor({name}) else {name}"
    depth = len(nesting) - (nesting[-1] == MIXED)
    item = "part" if depth == 1 else "parts" if depth == 2 else "group"
    inner = _detached(item, nesting[1:])
    forms = {
        "tuple": f"tuple({inner} for {item} in {name})",
        "list": f"[{inner} for {item} in {name}]",
        "dict": f"{{key: {inner} for key, {item} in {name}.items()}}",
    }
    return need(forms.get(nesting[0]))


def _tidy(backward: BackwardPass, patch: Patch) -> str:
    """Drops a `retain_graph` that is no longer needed, and clears gradients where the error hid that lack."""
    call, extras = call_at(backward.site), ""
    statement = call.statement
    only_pass = all(each.site.is_like(backward.site) for each in backward.earlier)
    if only_pass and keyword(call, "retain_graph") and patch.drop_keyword(call, "retain_graph"):
        extras += "; drop `retain_graph`"
    step, loop = step_after(statement), statement.loop
    if step and loop and isinstance(step.node, ast.Expr) and only_pass and not calls_in([loop], "zero_grad"):
        calls = [each for each in loop.statement.block if isinstance(each.node, ast.Expr)]
        outside = [each for each in calls if calls_in([each], "zero_grad")]
        if outside:
            patch.delete(outside[0])
            patch.insert_before(statement, edits.lines_of(outside[0]))
            extras += "; clear the gradients in every step"
    return extras


def _reset(backward: BackwardPass, total: Carrier) -> Fix:
    statement = call_at(backward.site).statement
    require(total.spans and total.spans[0].scope is statement.scope)
    name, step = total.spans[0].text, step_after(statement) or statement
    patch = Patch()
    patch.insert_after([step, *(later for later in following(step) if reads(later, name))][-1], f"{name} = 0")
    extras = _tidy(backward, patch)
    effect = "Each step trains on the losses added since the last one."
    return changing(patch, f"Reset {words.code(name)} after each step{extras}", effect)


def _reached_directly(backward: BackwardPass, found: list[Carrier]) -> set[Leaf]:
    """The leaves that would still get gradients if the carriers were detached."""
    old = {each.value.first_node for each in found} | {each.value.last_node - 1 for each in found}
    direct: set[Leaf] = set()
    pending, seen = backward.nodes[:1], set[BackwardNode]()
    for node in pending:
        if node.leaf is not None:
            direct.add(node.leaf)
        elif node.number not in old and not node.freed:
            pending += [child for child in node.children if child and child not in seen]
            seen.update(filter(None, node.children))
    return direct


def _would_starve(backward: BackwardPass, direct: set[Leaf]) -> bool:
    """Whether detaching would starve a parameter that this step's optimizer trains."""
    optimizers = {leaf.optimizer for leaf in direct if leaf.optimizer}
    behind = [node.leaf for node in backward.nodes if node.leaf and node.leaf not in direct]
    return any(leaf.optimizer and (leaf.optimizer in optimizers or not optimizers) for leaf in behind)


def _stands_for_parameters(found: list[Carrier], direct: set[Leaf]) -> bool:
    """As `log_scale.exp()` does. Targets and anchors are made with data, or used beside their source."""
    origins = lineage.ancestors((each.value for each in found), lambda value: value.leaf is None)
    origins = [value for value in origins if value.leaf or not value.inputs]
    return all(value.leaf and value.leaf.optimizer and value.leaf not in direct for value in origins)


def _detach_once(backward: BackwardPass, found: list[Carrier]) -> Fix:
    patch = Patch()
    for carrier in found:
        target = first_of(carrier.spans)
        node = target.statement.node
        word = names.last_word(target.text)
        nesting = next((h.nesting for h in carrier.value.holdings if names.last_word(h.name) == word), ())
        if isinstance(node, ast.Assign) and node.targets[0] is target.node and not nesting:
            patch.append(target.at(node.value), ".detach()")
        elif isinstance(node, ast.Expr):
            for stored in stored_items(target.statement, carrier.value):
                patch.append(stored, ".detach()")
        else:
            patch.insert_after(target.statement, f"{target.text} = {_detached(target.text, nesting)}")
    extras = _tidy(backward, patch)
    named, (it, are) = carriers.listed(found), ("it", "is") if len(found) == 1 else ("they", "are")
    made = words.agreeing(found, "it", "them")
    effect = f"{named} {are} then fixed data, and this loss does not train what made {made}."
    return changing(patch, f"Detach {named} once, where {it} {are} made{extras}", effect)


def _recompute(backward: BackwardPass, found: list[Carrier]) -> Fix:
    patch = Patch()
    for carrier in found:
        recompute.in_every_step(carrier, backward, patch)
    extras = _tidy(backward, patch)
    effect = "Every step then builds its own graph, and the parameters behind it go on learning."
    return safe(patch, f"Compute {carriers.listed(found)} in every step{extras}", effect)
