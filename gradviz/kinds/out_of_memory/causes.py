"""Tells apart what has filled a device. Each cause knows the bytes that ending it would free."""

import ast
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from gradviz.analysis import naming
from gradviz.analysis.memory import grouped, total
from gradviz.kinds.out_of_memory.blocks import is_only_saved
from gradviz.model.census import RUNNING, Exhaustion, Stored
from gradviz.model.records import NO_NODE, Document, Site, Value
from gradviz.source import flow, names
from gradviz.source.search import called, following, parts, receiver
from gradviz.source.syntax import Function, Span, statements

_PASSES = ("backward", "grad", "manual_backward")


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A forward pass has built graphs that no backward was seen to need. `repeats` is how often it has begun.

    It is in doubt while the source shows a backward that may be meant for it. `calls` are all since the
    last backward, and `trained` the sites that earlier ones have been through.
    """

    frees: int
    first: Value
    call: Span | None
    repeats: int
    in_eval_mode: bool
    is_in_doubt: bool
    holders: tuple[str, ...]
    calls: list[Value]
    trained: Collection[Site]


@dataclass(frozen=True, slots=True)
class Kept:
    """Nothing but these variables holds these bytes. They are `in_use` if the running call needs them too."""

    frees: int
    names: tuple[str, ...]
    stored: list[Stored]
    in_use: bool = False


def evaluation(fact: Exhaustion, stored: list[Stored], trained: Collection[Site]) -> Evaluation | None:
    layers = [
        each for each in fact.calls if each.first_node != NO_NODE and each.module and not each.op.is_loss
    ]
    if fact.stage != "forward" or not layers or any(each.site in trained for each in layers):
        return None
    first = layers[0]
    in_eval_mode = all(each.evaluated for each in layers if any(source.leaf for source in each.inputs))
    is_in_doubt = _may_reach_a_pass(first)
    repeats = sum(
        each.site is first.site and each.module is first.module and not each.index for each in layers
    )
    if not (in_eval_mode and first.evaluated) and (is_in_doubt or not trained or repeats < 2):
        return None
    recent = set(fact.calls)
    freed = [each for each in stored if is_only_saved(each) and recent.issuperset(each.savers)]
    call, holders = naming.model_call(first.site), holders_of(freed)
    return Evaluation(
        total(freed), first, call, repeats, in_eval_mode, is_in_doubt, holders, fact.calls, trained
    )


def holders_of(stored: list[Stored]) -> tuple[str, ...]:
    """The variables that hold the most first, without those of the calls in progress."""
    heaviest = (each[0].holders for each in grouped(stored, lambda each: each.holders))
    return tuple(dict.fromkeys(name for each in heaviest if RUNNING not in each for name in sorted(each)))


def _may_reach_a_pass(call: Value) -> bool:
    """Whether the model's result may go on to a later backward, or to a library that could start one."""
    spans, model = naming.spans_of(call.site), naming.model_call(call.site)
    if model is None or receiver(model) not in ("", "self", *_owners(call, called(model))):
        return True
    outer, near = spans[spans.index(model) :], naming.documents_near(call.site)
    for span, caller in zip_longest(outer, outer[1:]):
        later = [span.statement, *(each for block in span.statement.enclosing for each in following(block))]
        users = [part for each in later for part in parts(each) if part != span and flow.depends(part, span)]
        if any(isinstance(each.node, ast.Call) and starts_a_pass(each, near) for each in users):
            return True
        leaving = [each.statement for each in (span, *users)]
        if any("." in target.text for each in leaving for target in names.stored_in(each)):
            return True
        if not any(
            isinstance(each.node, ast.Return) or isinstance(names.value_of(each.node), ast.Yield)
            for each in leaving
        ):
            return False
        if caller is None or called(caller) != span.function_name:
            return True
    return False


def _owners(call: Value, attribute: str) -> list[str]:
    """What has a module by this name, on the way to the one that made the call."""
    owner, found, _ = f"{naming.module_of(call)}.".partition(f".{attribute}.")
    return [owner] if found else []


def starts_a_pass(span: Span, documents: list[Document]) -> bool:
    """Whether it calls backward, by itself or through functions of these documents."""
    written = (each for document in documents for each in statements(document))
    defined = [(each.node.name, each) for each in written if isinstance(each.node, Function)]
    pending = [span]
    for code in pending:
        callees = {called(part) for part in parts(code) if isinstance(part.node, ast.Call)}
        if not callees.isdisjoint(_PASSES):
            return True
        pending += [each for name, each in defined if name in callees and each not in pending]
    return False


def old_graphs(fact: Exhaustion, stored: list[Stored]) -> Kept | None:
    """The variables through which the most is still saved for the backward of an earlier step."""
    old = [each for each in stored if fact.observed and each.is_old and is_only_saved(each)]
    named = [each for each in old if each.holders - {RUNNING}]
    if not named:
        return None
    holders = grouped(named, lambda each: each.holders)[0][0].holders
    freed = [each for each in old if each.holders <= holders]
    # The running functions have names of their own for what they were given.
    named_first = [name for name in (*fact.census.held, *sorted(holders)) if name in holders - {RUNNING}]
    in_use = RUNNING in holders
    return Kept(total(freed), tuple(dict.fromkeys(named_first[:1] if in_use else named_first)), freed, in_use)


def variables(stored: list[Stored]) -> Iterator[Kept]:
    """What each variable alone holds of data and results, the most first."""
    own = (each for each in stored if each.use == "other" and each.module is None and len(each.holders) == 1)
    for group in grouped(own, lambda each: each.holders):
        if RUNNING not in group[0].holders:
            yield Kept(total(group), tuple(group[0].holders), group)


def waiting_losses(fact: Exhaustion, stored: list[Stored]) -> list[Value]:
    """The losses of one line whose graphs all wait for a backward."""
    savers = {call for each in stored for call in each.savers}
    losses = [each for each in fact.calls if each.op.is_loss and each in savers]
    commonest = Counter(each.site for each in losses).most_common(1)
    return [each for each in losses if each.site is commonest[0][0]]
