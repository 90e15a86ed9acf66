from collections.abc import Iterator
from functools import partial
from pathlib import PurePath

from msgspec.structs import replace

from gradviz.analysis import memory, naming, words
from gradviz.analysis.memory import of_use, total
from gradviz.analysis.words import size_in_bytes as size
from gradviz.kinds.base import Rule
from gradviz.kinds.out_of_memory import blocks, causes, remedies
from gradviz.kinds.out_of_memory.remedies import Remedy
from gradviz.model.census import LAST_ERROR, Exhaustion, Stored, Use
from gradviz.model.facts import BackwardPass, End, Fact
from gradviz.model.findings import Finding
from gradviz.model.places import Related
from gradviz.model.records import Site
from gradviz.report import Report, Symptom
from gradviz.source.syntax import location

WORTH_A_WORD = 0.1
"""The share of what a device holds, from which freeing it is advised."""
TO_BLAME = 0.25
MAX_LINES = 3
MAX_SITES = 20_000

_USES: dict[Use, str] = {
    "saved": "saved for backward",
    "parameters": "of parameters",
    "gradients": "of gradients",
    "optimizer": "of optimizer state",
    "other": "of other tensors",
}


class OutOfMemory(Rule):
    """Torch could not allocate a tensor, on a device or on the CPU.

    The finding says what the memory held at that moment, on which lines, and how much each remedy would
    free: letting go of a graph that was kept by mistake, evaluating under `no_grad`, or checkpointing.
    The culprit is the line that holds memory by mistake, or else the call that failed. An error that the
    program catches, as a search for the batch size does, is not reported. See [Memory](../memory.md).
    """

    kind = "out-of-memory"
    order = 115
    facts = (BackwardPass, Exhaustion, End)
    error_texts = (
        "CUDA out of memory",
        "MPS backend out of memory",
        "DefaultCPUAllocator: can't allocate memory",
    )

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._trained: set[Site] = set()
        self._retained_at: Site | None = None
        self._failure: Exhaustion | None = None

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass):
            if fact.nodes and len(self._trained) < MAX_SITES:
                self._trained.update(node.value.site for node in fact.nodes if node.value and not node.leaf)
                self._retained_at = fact.site if fact.retained and fact.accumulates else None
        elif isinstance(fact, Exhaustion):
            self._failure = fact
        # By the end, `graph-growth` has had its say.
        if (failure := self._failure) and (isinstance(fact, End) or not failure.observed):
            self._failure = None
            self._report(failure)

    def _report(self, fact: Exhaustion) -> None:
        stored = [each for each in fact.census.stored if each.device == fact.device]
        needed = total(stored) + (fact.requested or 0)
        found = [each for each in self._remedies(fact, stored) if each.frees > WORTH_A_WORD * needed]
        mistakes = [each for each in found if each.why and each.frees > TO_BLAME * needed]
        cause = max(mistakes, key=lambda each: each.frees, default=None)
        found.sort(key=lambda each: (each is not cause, each.is_open, -each.frees))
        keepers = (name for each in found if each is cause or each.is_open for name in each.names)
        explains = Symptom.FULL_OF_GRAPHS.of(keepers)
        self.add(location(fact.site), partial(self._finding, fact, stored, found, cause), explains=explains)

    def _remedies(self, fact: Exhaustion, stored: list[Stored]) -> Iterator[Remedy]:
        yield remedies.forget_error(total(each for each in stored if each.holders == {LAST_ERROR}))
        stored = [each for each in stored if each.holders != {LAST_ERROR}]
        if old := causes.old_graphs(fact, stored):
            remedy = remedies.let_go(fact, old, self._retained_at)
            for growth in self.report.explaining(Symptom.KEPT_GRAPHS.of(old.names))[:1]:
                remedy.culprit, remedy.label = growth.culprit, growth.label
                remedy.fixes = tuple if old.in_use else partial(tuple, growth.fixes)
            yield remedy
        yield from (remedies.move_away(fact, kept) for kept in causes.variables(stored))
        if evaluation := causes.evaluation(fact, stored, self._trained):
            yield remedies.evaluate(evaluation)
        if fact.stage in ("forward", "backward") and (evaluation is None or evaluation.is_in_doubt):
            if len(losses := causes.waiting_losses(fact, stored)) > 2:
                yield remedies.backward_sooner(losses, [*filter(blocks.is_only_saved, stored)])
            elif plan := blocks.best(fact, stored):
                yield remedies.checkpoint(plan)

    def _finding(
        self, fact: Exhaustion, stored: list[Stored], found: list[Remedy], cause: Remedy | None
    ) -> Finding:
        device = {None: "the device", "cpu": "the CPU"}.get(fact.device, f"`{fact.device}`")
        call, requested = naming.quoted_call(fact.site, "torch"), fact.requested or 0
        is_too_large = requested > total(stored) and fact.stage != "moving"
        failed = f"asked for {size(requested)}" if requested else "the allocation failed here"
        why = cause.why if cause else f"{call} {failed} at once" if is_too_large else None
        blamed = cause and cause.culprit
        shapes = words.listed(words.shape(each) for each in fact.shapes if each)
        unmoved = total(each for each in of_use(fact.census.stored, "parameters") if each.device == "cpu")
        return self.finding(
            "error",
            f"{device} ran out of memory" + (f": {why}" if why else f" {_during(fact, call)}"),
            blamed or naming.shown(fact.site, fact.site),
            label=cause.label if cause and blamed else failed,
            step=fact.census.step,
            names=[*(name for each in found for name in each.names), fact.module and fact.module.name],
            related=[
                naming.mention(naming.shown(fact.site, fact.site), "failed", failed) if blamed else None,
                *_heaviest_lines(stored, WORTH_A_WORD / 2 * (total(stored) + requested)),
            ],
            notes=[
                _holdings(device, stored),
                f"{size(unmoved)} of parameters were still on the CPU" if fact.stage == "moving" else None,
                f"the operands had shape {shapes}" if shapes and is_too_large else None,
                "the graphs were too large to weigh whole" if fact.census.is_partial else None,
                "a deep trace also keeps copies, which are not counted here" if fact.is_deep else None,
            ],
            help=[
                *(each.help for each in found),
                *(() if cause else remedies.in_general(fact, stored, is_too_large)),
            ],
            fixes=cause.fixes if cause else tuple,
        )


def _during(fact: Exhaustion, call: str) -> str:
    if fact.stage == "moving":
        return f"while {call} moved the model"
    if fact.stage == "update" and fact.optimizer and not fact.optimizer.steps:
        return f"in the first step of {words.code(fact.optimizer.name or fact.optimizer.kind)}"
    module = fact.module and fact.module.name
    return f"in {words.code(module) if module else call}"


def _holdings(device: str, stored: list[Stored]) -> str | None:
    groups = memory.grouped(stored, lambda each: each.use)
    uses = [
        f"{size(total(each))} {_USES[each[0].use]}" for each in groups if total(each) > total(stored) / 200
    ]
    whole = f"{size(total(stored))} in tensors: " if len(uses) > 1 else ""
    return f"{device} held {whole}{words.listed(uses, 5)}" if uses else None


def _heaviest_lines(stored: list[Stored], least: float) -> Iterator[Related | None]:
    placed = (each for each in of_use(stored, "saved", "other") if memory.line_of(each))
    for line in memory.grouped(placed, lambda each: (memory.line_of(each), each.use))[:MAX_LINES]:
        if total(line) > least and (call := memory.heaviest_call(line)):
            place = replace(naming.shown(call), module=None, library=())  # it may serve many modules
            what = "saved for backward" if line[0].use == "saved" else "in tensors that are still held"
            inside = place.inside
            where = f"{PurePath(inside.file).name}:{inside.line}" if inside else "this line"
            yield naming.mention(place, "holds", f"{where} has {size(total(line))} {what}")
