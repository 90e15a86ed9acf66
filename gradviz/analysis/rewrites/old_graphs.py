"""Fixes for a tensor that leads backward into the graph of an earlier step."""

import ast
import textwrap
from functools import partial

from gradviz.analysis import carriers, lineage, naming, words
from gradviz.analysis.carriers import Carrier
from gradviz.analysis.rewrites import recompute, stores
from gradviz.analysis.rewrites.locate import call_at, step_after
from gradviz.analysis.rewrites.offer import changing, first_of, need, offers, require, safe
from gradviz.model.facts import BackwardNode, BackwardPass
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Holding, Leaf, Value
from gradviz.source import edits, names, uses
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
_RESET = " Before you run this cell again, run the one that first sets the state, to drop its dead graph."


def for_carriers(backward: BackwardPass, found: list[Carrier]) -> tuple[Fix, ...]:
    if not carriers.is_remade(found[0], backward):
        return _for_cached(backward, found)
    if carriers.is_running_total(found[0]):
        return offers(partial(_reset, backward, found[0]))
    if any(isinstance(span.statement.node, ast.Expr) for each in found for span in each.spans[:1]):
        # It is put into a collection.
        return offers(partial(_detach_once, backward, found), partial(_truncate, backward, found), most=1)
    return offers(partial(_truncate, backward, found), partial(_train_across, backward, found))


def _for_cached(backward: BackwardPass, found: list[Carrier]) -> tuple[Fix, ...]:
    """A tensor that was computed once stands in for what made it, or else is a snapshot to compare with."""
    direct = _reached_directly(backward, found)
    is_beside_source = any(leaf in direct and leaf.optimizer for leaf in _behind(backward, found))
    is_compared = any(_is_compared(each, backward) for each in found)
    detach = partial(_detach_once, backward, found)
    again = partial(_recompute, backward, found, is_beside_source or is_compared)
    if is_compared:
        return offers(
            detach, again, most=2 if _would_starve(backward, direct) and not is_beside_source else 1
        )

    if _would_starve(backward, direct):
        return offers(again)
    return offers(again, detach) if _stands_for_parameters(found, direct) else offers(detach, again)


def _behind(backward: BackwardPass, found: list[Carrier]) -> set[Leaf]:
    old = _nodes_of(found)
    pending = [node for node in backward.nodes if node.leaf is None and (node.number in old or node.freed)]
    seen = set(pending)
    for node in pending:
        pending += [child for child in node.children if child and child not in seen]
        seen.update(filter(None, node.children))
    return {node.leaf for node in seen if node.leaf}


def _nodes_of(found: list[Carrier]) -> set[int]:
    return {each.value.first_node for each in found} | {each.value.last_node - 1 for each in found}


def _is_compared(carrier: Carrier, backward: BackwardPass) -> bool:
    """Whether a loss measures how far something that this step computed is from it."""
    for value in backward.recent:
        if value.op.has(Trait.SUBTRACTION, Trait.DIVISION) and carrier.value in value.inputs:
            # Against its own kind, as an old policy's probabilities are against the new one's.
            others = (each for each in value.inputs if each is not carrier.value)
            if any(each.op is carrier.value.op and each.requires_grad for each in others):
                return True
        gap = value.inputs[0] if value.inputs and value.op.has(Trait.MAGNITUDE, Trait.LENGTH) else value
        is_gap = gap is not value and gap.op.has(Trait.SUBTRACTION) and len(set(value.inputs)) == 1
        if is_gap or value.op.has(Trait.LOSS, Trait.UNIT_LENGTH):
            sides = [each for each in (gap if is_gap else value).inputs[:2] if each.requires_grad]
            kept = [carrier.value in lineage.walk([each], _has_one_source) for each in sides]
            if sorted(kept) == [False, True]:
                return True
    return False


def _has_one_source(value: Value) -> bool:
    return len(value.inputs) == 1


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
        stored = {span.statement for each in found for span in each.spans} & set(following(statement))
        last = max([step_after(statement) or statement, *stored], key=lambda span: span.node.lineno)
        patch.insert_after(_last_use(statement, found) or last, lines)
    extras = _tidy(backward, patch)
    title = f"Detach {carriers.listed(found)} between steps{extras}"
    effect = "The state's values carry on from batch to batch, and gradients stop at the boundary."
    return changing(patch, title, effect + (_RESET if outlives and not early else ""))


def _last_use(statement: Span, found: list[Carrier]) -> Span | None:
    """The line that stores plain variables, if nothing in the rest of the loop can need their graph."""
    stored = [span for each in found for span in each.spans[:1]]
    if len(stored) < len(found) or statement.parent != statement.loop:
        return None
    store = stored[0].statement
    if any(each.statement != store or not isinstance(each.node, ast.Name) for each in stored):
        return None
    if store not in statement.block or any(each.name != each.spans[0].text for each in found):
        return None
    functions = [each for each in statements(store.document) if isinstance(each.node, ast.FunctionDef)]
    users = [*following(store), *(each for each in functions if not each.contains(store))]
    free = (use for each in users for span in stored for use in reads(each, span.text))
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
            lines = (f"{each.name} = {stores.detached(each.name, each.nesting)}\n" for each in held if each)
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
    old = _nodes_of(found)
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
        holding, statement = _holding_of(carrier, target), target.statement
        if isinstance(statement.node, ast.Expr) or len(names.targets(statement)) == 1:
            item, nesting = need(stores.item_of(statement, carrier.value, holding))
            require(not _is_read_back(item, target, carrier, backward))
            stores.detach(item, nesting, patch)
        else:
            require(holding.name.count("[") == target.text.count("["))
            patch.insert_after(statement, f"{target.text} = {stores.detached(target.text, holding.nesting)}")
    extras = _tidy(backward, patch)
    named, (it, are) = carriers.listed(found), ("it", "is") if len(found) == 1 else ("they", "are")
    made = words.agreeing(found, "it", "them")
    effect = f"{named} {are} then fixed data, and this loss does not train what made {made}."
    return changing(patch, f"Detach {named} once, where {it} {are} made{extras}", effect)


def _holding_of(carrier: Carrier, target: Span) -> Holding:
    """A variable that has the tensor only as an attribute, as a distribution does, cannot be detached."""
    value, word = carrier.value, names.last_word(target.text)
    seen = value.holdings or [Holding(name, (), None) for name in value.names]
    own = [each for each in seen if names.last_word(each.name) == word]
    require(own or not any(word in each.name.split(".") for each in seen))
    return own[0] if own else Holding(target.text, (), None)


def _is_read_back(item: Span, holder: Span, carrier: Carrier, backward: BackwardPass) -> bool:
    """Whether this step's loss has its own new tensor from the collection, and so needs it with its graph."""
    made = (node.value for node in backward.nodes if node.value and node.value.serial > carrier.value.serial)
    if not any(value.step > carrier.value.step and value.site.is_like(carrier.value.site) for value in made):
        return False
    statement = item.statement
    later = uses.reads_after(statement, names.without_index(holder).text)
    sources = uses.sources_of(item) if isinstance(item.node, ast.Name) else []
    others = [read for source in sources for read in uses.reads_after(source, item.text) if read != item]
    return not others and any(read.statement != statement for read in later)


def _recompute(backward: BackwardPass, found: list[Carrier], may_be_snapshot: bool) -> Fix:
    patch = Patch()
    for carrier in found:
        recompute.in_every_step(carrier, backward, patch)
    title = f"Compute {carriers.listed(found)} in every step{_tidy(backward, patch)}"
    if may_be_snapshot:
        return changing(patch, title, "It then follows the weights as they change, and is no longer fixed.")
    effect = "Every step then builds its own graph, and the parameters behind it go on learning."
    return safe(patch, title, effect)
