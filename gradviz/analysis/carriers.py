"""Finds the tensors through which a backward pass reaches a graph that it can no longer use."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, takewhile

from gradviz import operators
from gradviz.analysis import lineage, naming, words
from gradviz.model.facts import BackwardNode, BackwardPass, EarlierPass
from gradviz.model.operators import Trait
from gradviz.model.places import Place, Related
from gradviz.model.records import NO_NODE, Site, Value
from gradviz.source import cells, documents, flow, hooks, names, places
from gradviz.source.search import involves
from gradviz.source.syntax import Span, innermost


@dataclass(slots=True, eq=False)
class Carrier:
    """`spans` are the variables that receive it, the most telling first. `users` are its new uses."""

    value: Value
    name: str
    aliases: tuple[str, ...]
    spans: tuple[Span, ...]
    place: Place
    users: list[Value]

    @property
    def untraced(self) -> bool:
        return self.value.op is operators.OUTSIDE


def first_pass_after(backward: BackwardPass, node: BackwardNode) -> EarlierPass | None:
    """The earlier pass that ran this node, or else the first one since the node was made."""
    ran = [each for each in backward.earlier if node.number in each.numbers]
    freed = [each for each in ran if not each.retained]
    since = [each for each in backward.earlier if each.clock > node.number >= backward.trace_clock]
    return next(iter(freed or ran or since), None)


def across_steps(backward: BackwardPass, earlier: EarlierPass | None) -> list[Carrier]:
    """The tensors made before the earlier pass, or before the trace, that later calls used."""
    clock = earlier.clock if earlier else backward.trace_clock
    if earlier is not None and earlier.site.is_like(backward.site):
        # What follows the step in the loop's body still belongs to the old iteration.
        old = takewhile(lambda value: value.site.order >= earlier.site.order, backward.recent)
        if len(after := list(old)) < len(backward.recent):
            clock = max([clock, *(value.last_node for value in after if value.first_node != NO_NODE)])
    if earlier is not None and earlier.step < backward.step:
        made = (node.value for node in backward.nodes if node.value and node.leaf is None)
        clock = max([clock, *(v.last_node for v in made if v.step <= earlier.step and lineage.traced(v))])
    return _carriers(backward, {node for node in backward.nodes if node.number < clock}, shared=False)


def shared_with(backward: BackwardPass, earlier: EarlierPass) -> list[Carrier]:
    """The tensors at which this pass joins the graph of the earlier one."""
    both = {node for node in backward.nodes if node.number in earlier.numbers}
    return _carriers(backward, both, shared=True)


def is_remade(carrier: Carrier, backward: BackwardPass) -> bool:
    """Whether each step makes the carrier anew, as with recurrent state, and not just once."""
    made = carrier.value
    if not backward.observed:
        return made in backward.recurring
    if carrier.untraced:
        rebound = {names.last_word(name) for user in carrier.users for name in naming.assigned_at(user.site)}
        in_loop = any(_is_repeated(span, backward.site) for span in carrier.spans)
        return in_loop or names.last_word(carrier.name) in rebound
    later = (value for value in backward.recent if value.serial > made.serial)
    if any(value.op.traits == made.op.traits and value.site.is_like(made.site) for value in later):
        return True
    # A line below the backward call has had no chance yet to run again.
    below = made.site.order > backward.site.order
    return below and any(_is_repeated(span, backward.site) for span in naming.spans_of(made.site))


def sites(carriers: list[Carrier]) -> list[Site]:
    return [carrier.value.site for carrier in carriers]


def is_running_total(carrier: Carrier) -> bool:
    is_added = all(user.op.has(Trait.ADDITION) for user in carrier.users)
    return not carrier.value.shape and bool(carrier.users) and is_added


def _is_repeated(span: Span, backward: Site) -> bool:
    """Whether the innermost loop around a backward call also runs this code."""
    loop = next((each.loop for each in naming.spans_of(backward) if each.loop), None)
    return loop is not None and loop.contains(span)


def mentions(carriers: list[Carrier], predicate: str) -> Iterator[Related | None]:
    """A "carried" place for each variable, labelled with its name and the `predicate`."""
    for carrier in carriers:
        named: list[tuple[naming.Where, str]] = [(s, names.without_index(s).text) for s in carrier.spans[:2]]
        for at, name in named or [(carrier.place, carrier.name)]:
            yield naming.mention(at, "carried", f"{words.code(name)} {predicate}")


def age(carrier: Carrier, backward: BackwardPass) -> str:
    """Words for where a carrier takes a graph from and to."""
    if not backward.observed:
        return "the last step's graph into this one"
    if not (backward.step or carrier.untraced):
        return "an old graph into this backward"
    old = "an earlier run's" if carrier.untraced else f"step {min(carrier.value.step, backward.step - 1)}'s"
    return f"{old} graph into step {backward.step}"


def listed(carriers: list[Carrier]) -> str:
    return words.listed_code(carrier.name for carrier in carriers)


def advice(carriers: list[Carrier], backward: BackwardPass) -> list[str]:
    """What to do about tensors that lead into the graph of an earlier step."""
    carried = listed(carriers)
    if not is_remade(carriers[0], backward):
        return [
            f"if {carried} is fixed data, compute it under `torch.no_grad()` or detach it; "
            "what made it is then not trained",
            f"if what made it should be trained, compute {carried} inside the loop, once per step",
        ]
    if is_running_total(carriers[0]):
        return [f"reset {carried} after each backward; each step then trains on its own batches only"]
    left_over = carriers[0].untraced and backward.observed
    their = words.agreeing(carriers, "its", "their")
    reset = f"an earlier run left its graph in {carried}: run the code that first sets it again"
    return [
        *([reset] if left_over else []),
        f"detach {carried} between steps; {their} values carry on, and gradients stop at the batch boundary",
        "to train across k batches, add up their losses, then call backward and step once, "
        "and detach after that",
    ]


def idle_detaches(backward: BackwardPass, carriers: list[Carrier]) -> list[str]:
    """Why the `detach` calls that the user has already tried do not help."""
    found = {}
    for value in backward.recent if carriers else ():
        source = value.inputs[0] if value.inputs else None
        if value.op.has(Trait.DETACHES) and source and source.requires_grad and source.leaf is None:
            span = None if value.site.library else innermost(value.site)
            if span is None or isinstance(span.tree.parents[span.node], ast.Attribute):
                continue  # `.detach().numpy()` and the like are logging, not an attempt at a fix
            line = places.describe(places.of_span(span))
            if isinstance(span.tree.parents[span.node], ast.Expr) and not value.op.in_place:
                reason = "returns a new tensor, which is dropped: assign it back"
            else:
                reason = f"cuts another path; the old graph is still reached through {listed(carriers)}"
            found[value.site] = f"{words.code(span.text)} on {line} {reason}"
    return list(found.values())[:2]


def _carriers(backward: BackwardPass, old: set[BackwardNode], shared: bool) -> list[Carrier]:
    broken = _leading_to_damage(backward, old)
    crossings: dict[Value, list[Value]] = {}
    for node in reversed(backward.nodes):
        for child in node.children if node not in old else ():
            if child in broken and child is not None:
                inputs = node.value.inputs if node.value else ()
                exact = [source for source in inputs if source.first_node <= child.number < source.last_node]
                for value in exact or filter(None, [child.value]):
                    crossings.setdefault(value, []).extend(filter(None, [node.value]))
    for root in backward.roots:
        if any(node.value is root for node in broken):
            crossings.setdefault(root, [])
    found: dict[str, Carrier] = {}
    for value, users in crossings.items():
        carrier = _untraced(value, users) if value.op is operators.OUTSIDE else _traced(value, users, shared)
        found.setdefault(carrier.name, carrier)
    return list(found.values())


def _leading_to_damage(backward: BackwardPass, old: set[BackwardNode]) -> set[BackwardNode]:
    broken: set[BackwardNode] = set()
    for node in sorted(old, key=lambda node: node.number):
        unusable = node.freed or any(saved.expected is not None for saved in node.saved)
        if unusable or any(child in broken for child in node.children):
            broken.add(node)
    return broken


def _traced(value: Value, users: list[Value], shared: bool) -> Carrier:
    # An attribute outlives its function, and of the rest the outermost variable does.
    outermost_first = value.names[::-1]
    live = sorted(outermost_first, key=lambda name: not name.startswith("self."))
    bound = [target for span in naming.spans_of(value.site) for target in names.stored_in(span.statement)]
    variables = [target for target in bound if isinstance(target.node, ast.Name)]
    bound = [target for target in bound if target not in variables] + variables[::-1]
    spans = [t for name in live for t in bound if names.last_word(t.text) == names.last_word(name)]
    receivers = _receivers(value, users, shared)
    if not spans and (hooked := _kept_by_hook(value, users)):
        return hooked
    if not spans:
        owners = [target for name in live for target in bound if target.text == names.first_word(name)]
        spans = [] if shared and receivers else [*_stores_beside(value, live), *owners]
        spans += receivers[:1]
    aliases = [*(names.without_index(span).text for span in (*spans, *receivers)), *live]
    place = places.of_span(spans[0]) if spans else naming.shown(value)
    name = aliases[0] if aliases else naming.text_of(value)
    return Carrier(value, name, tuple(dict.fromkeys(aliases)), tuple(dict.fromkeys(spans)), place, users)


def _kept_by_hook(value: Value, users: list[Value]) -> Carrier | None:
    """A forward hook stores a layer's result after the call that made it, and so is not on its stack."""
    for path in (*value.variables, *value.names):
        for statement in names.bindings(path, nearby := naming.documents_near(value.site)):
            if hooks.stores_given(statement, nearby):
                spans = tuple(names.stored_as(path, statement))
                return Carrier(value, path, (path, spans[0].text), spans, places.of_span(spans[0]), users)
    return None


def _receivers(value: Value, users: list[Value], shared: bool) -> list[Span]:
    """The variable that gets a value, in the innermost function that also sees its uses."""
    depth = min((flow.shared_depth(value.site, user.site) for user in users), default=len(value.site.frames))
    spans = naming.spans_of(value.site)
    if shared and 0 < depth < len(spans) and len(found := names.assigned_to(spans[-depth])) == 1:
        return found
    found = names.receivers(value.site)
    return found[min(value.index, len(found) - 1) :][:1] if found else []


def _stores_beside(value: Value, live: list[str]) -> list[Span]:
    """Where the function that made a value goes on to store something under one of its names."""
    for made in naming.spans_of(value.site):
        for name in live:
            for statement in names.bindings(name, [made.document]):
                if statement.scope is made.scope and statement.node.lineno > made.node.lineno:
                    return names.stored_as(name, statement)
    return []


def _has_no_graph(statement: Span) -> bool:
    return names.is_fresh_start(statement) or involves(statement, Trait.DETACHES)


def _untraced(value: Value, users: list[Value]) -> Carrier:
    """A tensor from before the trace has no recorded call, but its cell is known, and so is its name."""
    outermost_first = value.names[::-1]
    live = sorted(outermost_first, key=lambda name: (not name.startswith("self."), name.count(".")))
    if hooked := _kept_by_hook(value, users):
        return hooked
    cell = cells.maker_of(value.first_node)
    maker = [documents.of_cell(cell)] if cell else []
    nearby = list(dict.fromkeys([*maker, *naming.documents_near(value.site)]))
    for name in chain(live, (name.partition(".")[0] for name in live)):
        for statement in sorted(names.bindings(name, nearby), key=_has_no_graph):
            spans = tuple(names.stored_as(name, statement))
            shown = name if name not in live else names.without_index(spans[0]).text
            return Carrier(value, shown, (shown, *live), spans, places.of_span(spans[0]), users)
    name = live[0] if live else naming.text_of(value)
    return Carrier(value, name, tuple(live), (), places.of_document(maker[0]) if maker else Place(), users)
