"""What would help, in words, each with the bytes that it would free."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gradviz.analysis import keeping, naming, words
from gradviz.analysis.memory import of_use, total
from gradviz.analysis.words import size_in_bytes as size
from gradviz.kinds.out_of_memory import causes, fixes
from gradviz.kinds.out_of_memory.blocks import Checkpointing
from gradviz.model.census import Exhaustion, Stored
from gradviz.model.places import Fix
from gradviz.model.records import Site, Value
from gradviz.source import packages, places

MIN_COLLECTED = 3


@dataclass(slots=True)
class Remedy:
    """One that ends a mistake says `why` the memory is full, and may have a place to blame for it.

    One that `is_open` rests on whether a backward was to come, which the error has kept from showing.
    """

    frees: int
    help: str
    why: str | None = None
    culprit: naming.Where | None = None
    label: str = ""
    names: tuple[str, ...] = ()
    fixes: Callable[[], tuple[Fix, ...]] = tuple
    is_open: bool = False


def forget_error(frees: int) -> Remedy:
    advice = f"replace that error by another, as with `1/0`, and call `gc.collect()`, to free {size(frees)}"
    return Remedy(frees, advice, f"the traceback of an earlier error still holds {size(frees)}")


def let_go(fact: Exhaustion, old: causes.Kept, retained_at: Site | None) -> Remedy:
    names, frees = words.listed_code(old.names), size(old.frees)
    advice = f"keep `.item()` or `.detach()` in {names}, or delete what is not needed, to free {frees}"
    if old.in_use:
        advice = f"detach {names} between steps, to free {frees}; gradients then stop at a step's boundary"
    if retained_at:
        advice += f"; {places.describe(places.of_site(retained_at))} retains the graph after backward"
    why = f"{names} {words.agreeing(old.names, 'keeps', 'keep')} {frees} in the graphs of earlier steps"
    return Remedy(old.frees, advice, why, _store(fact, old), "its graph outlives the step", old.names)


def move_away(fact: Exhaustion, kept: causes.Kept) -> Remedy:
    """A variable is blamed only if one line has gone on adding to it."""
    name, frees, count = words.code(kept.names[0]), size(kept.frees), len(kept.stored)
    made, is_on_cpu = fact.census.held.get(kept.names[0]), fact.device == "cpu"
    if sum(bool(made and each.call and each.call.site is made.site) for each in kept.stored) < MIN_COLLECTED:
        advice = "keep less in it" if is_on_cpu else "keep it on the CPU, and move only the part in use"
        return Remedy(kept.frees, f"{name} holds {frees}: {advice}", names=kept.names)
    instead = "only the numbers that are needed" if is_on_cpu else "`.detach().cpu()`"
    advice = f"store {instead} in {name}, to free {frees}"
    why = f"{name} has collected {count:,} tensors, of {frees} in all"
    return Remedy(kept.frees, advice, why, _store(fact, kept), "stored here, and kept", kept.names)


def _store(fact: Exhaustion, kept: causes.Kept) -> naming.Where | None:
    made = fact.census.held.get(kept.names[0])
    return made and (keeping.statement_that_stores(made, kept.names[0]) or made)


def evaluate(found: causes.Evaluation) -> Remedy:
    frees, call = size(found.frees), words.code(found.call.text if found.call else "the model")
    if found.is_in_doubt:
        advice = f"{call} runs in eval mode; if no backward needs it, use `torch.no_grad()`, to free {frees}"
        return Remedy(found.frees, advice, names=found.holders, is_open=True)
    how = "in eval mode" if found.in_eval_mode else f"{found.repeats} times with no backward"
    return Remedy(
        found.frees,
        f"if it only evaluates, run it under `torch.no_grad()`, to free {frees}",
        f"{call} ran {how}, and its graphs hold {frees}",
        found.call,
        "runs with gradients on",
        found.holders,
        partial(fixes.without_graph, found),
    )


def backward_sooner(losses: list[Value], saved: list[Stored]) -> Remedy:
    line = places.describe(naming.place_of(losses[0]))
    advice = "if they are independent, call it on each as it is made, so that one graph lives at a time"
    advice = f"{len(losses)} losses from {line} wait for a backward: {advice}"
    return Remedy(total(saved), advice, names=causes.holders_of(saved), is_open=True)


def checkpoint(plan: Checkpointing) -> Remedy:
    first, last = words.code(plan.blocks[0]), words.code(plan.blocks[-1])
    which = first if first == last else f"each `{plan.kind}`, from {first} to {last},"
    how = f"call {which} through `torch.utils.checkpoint.checkpoint`"
    if plan.pieces:
        how = f"run {first} in {plan.pieces} segments through `torch.utils.checkpoint.checkpoint_sequential`"
    advice = (
        f"{how} with `use_reentrant=False`, to free {size(plan.frees)}; "
        f"backward then runs each again, which takes up to {size(plan.recomputed)} at a time"
    )
    if plan.has_buffers:
        advice += " and updates any running statistics twice"
    if (inside := packages.line_at(plan.first.site)) and inside.package == "transformers":
        advice += "; in transformers, the model's `gradient_checkpointing_enable()` does this"
    return Remedy(plan.frees, advice, names=plan.blocks[:1])


def in_general(fact: Exhaustion, stored: list[Stored], is_too_large: bool) -> Iterator[str]:
    """What is left to say when nothing is held by mistake."""
    lasting = total(of_use(stored, "parameters", "gradients", "optimizer"))
    if fact.stage == "moving":
        yield "load the parameters in a narrower dtype, or spread the model over several devices"
    elif is_too_large and fact.stage != "update":
        yield "check the sizes that go into this call, and how they broadcast; if all is meant, work in parts"
    elif fact.stage == "update" or lasting > total(stored) / 2:
        less = "a narrower dtype or a smaller model"
        if fact.stage == "update" or of_use(stored, "optimizer"):
            less = "fewer trained parameters, or an optimizer that keeps less, such as SGD or Adafactor"
        yield f"{size(lasting)} of this does not depend on the batch size, and takes {less}"
        if any("_multi_tensor_" in frame.code.co_name for frame in fact.site.library):
            yield "with `foreach=False`, the optimizer makes its temporaries for one parameter at a time"
    elif total(of_use(stored, "saved")) > total(stored) / 10:
        yield "use smaller batches, and add up the gradients of several before each step"
    else:
        yield "delete the tensors that are no longer needed, or work on smaller ones"
