from collections.abc import Callable, Hashable
from functools import partial

from gradviz.analysis import lineage, naming, settings, words
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.kinds.loss_misuse import broadcasts, causes, wording
from gradviz.kinds.loss_misuse.causes import Flaw, Misuse
from gradviz.kinds.loss_misuse.fixes import for_misuse
from gradviz.model.facts import BackwardPass, Fact, LossCall
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.records import Value
from gradviz.model.steps import Detail
from gradviz.report import Report, Symptom
from gradviz.source.syntax import location

_ANY_BROADCAST = Symptom.WRONG_LOSS.of([Flaw.BROADCAST])


class LossMisuse(Rule):
    """A loss was given something other than what it expects, and computes the wrong thing in silence.

    `nll_loss`, `ctc_loss` and `kl_div` take log-probabilities, normalised over the classes.
    `cross_entropy` and `binary_cross_entropy_with_logits` take raw scores and normalise them
    themselves. A prediction of shape `[N, 1]` and a target of shape `[N]` broadcast to `[N, N]`, which
    compares every prediction with every target. All of them take the prediction first. gradviz measures
    the values that the loss is given.

    The culprit is the loss call. The line that prepared its input is shown with it. In a hand-written
    loss, it is the first line that makes the `[N, N]` result. Pairs that are spelled out, as in
    `a[:, None] - b`, count as meant unless they are a plain squared error or a product that is only added up.
    A loss that broadcasts in evaluation is shown and mended with one that does so in training; alone,
    it is a warning.
    """

    kind = "loss-misuse"
    order = 40
    facts = (LossCall, BackwardPass)
    error_texts = ("Using a target size that is different to the input size",)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._evaluations: dict[Hashable, Value] = {}
        self._first_broadcast: tuple[Hashable, Callable[[], Finding]] | None = None

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, BackwardPass):
            for first, *others in broadcasts.find(fact) if fact.detail >= Detail.GRAPH else ():
                self._report(first, Misuse(Flaw.BROADCAST, also=tuple(others)), fact)
        elif isinstance(fact, LossCall) and fact.value.requires_grad:
            for misuse in filter(None, [causes.of_call(fact), causes.of_alignment(fact.alignment)]):
                self._report(fact.value, misuse, fact)
        elif isinstance(fact, LossCall) and fact.value.op.has(Trait.DISTANCE_LOSS) and causes.of_call(fact):
            self._report_evaluation(fact)

    def _report_evaluation(self, fact: LossCall) -> None:
        """Its wrong numbers steer early stopping and checkpoints, and would outlast a fix of the training."""
        where = location(fact.value.site)
        self.add(where, partial(self._finding, fact.value, Misuse(Flaw.BROADCAST, severity="warning"), fact))
        self.yield_to(where, _ANY_BROADCAST)
        if self.has(where) and where not in self._evaluations:
            self._evaluations[where] = fact.value
            if self._first_broadcast:
                cause, build = self._first_broadcast
                self.amend(cause, lambda _: build())

    def _report(self, loss: Value, misuse: Misuse, fact: LossCall | BackwardPass) -> None:
        cause = location((misuse.prepared or loss).site), misuse.flaw
        behind = lineage.walk([loss, *misuse.also], lambda value: value.requires_grad and value.leaf is None)
        harmed = [loss.site, *(value.leaf for value in behind if value.leaf)]
        evidence = Symptom.WRONG_LOSS.of(harmed) if misuse.severity == "error" else None
        build = partial(self._finding, loss, misuse, fact)
        if misuse.flaw is Flaw.BROADCAST and evidence and self._first_broadcast is None:
            build = partial(self._with_evaluations, loss, misuse, fact)
            self._first_broadcast, evidence = (cause, build), evidence | _ANY_BROADCAST
        self.add(cause, build, explains=evidence)

    def _with_evaluations(self, loss: Value, misuse: Misuse, fact: LossCall | BackwardPass) -> Finding:
        known = {location(each.site) for each in (loss, *misuse.also)}
        others = tuple(each for where, each in self._evaluations.items() if where not in known)
        return self._finding(loss, misuse._replace(evaluated=others), fact)

    def _finding(self, loss: Value, misuse: Misuse, fact: LossCall | BackwardPass) -> Finding:
        if isinstance(fact, LossCall):
            backward, (problem, evidence, advice) = fact.used_by, wording.of_call(misuse, fact)
        else:
            backward, (problem, evidence, advice) = fact, wording.of_broadcast(loss, *loss.inputs)
        prepared = misuse.prepared
        needs_axis = misuse.flaw is Flaw.BROADCAST and backward and broadcasts.reduces_by_axis(backward)
        by = words.code(loss.op.name) if loss.op.is_loss else naming.quoted(loss)
        operands = [naming.operand_text(loss, source) for source in loss.inputs[:2]]
        applied = f"{words.code(prepared.op.name)} is applied here" if prepared else ""
        return self.finding(
            misuse.severity,
            f"{by} {problem}",
            loss,
            label="called here" if loss.op.is_loss else f"gives {words.shape(loss.shape)}",
            step=loss.step,
            names=[*operands, prepared and naming.name_of(prepared)],
            related=[
                naming.mention(prepared, "prepared", applied),
                *(settings.behind(prepared) if prepared else ()),
                *(
                    naming.mention(each, "repeated", "broadcasts too")
                    for each in misuse.also + misuse.evaluated
                ),
            ],
            notes=[evidence],
            help=[advice],
            fixes=tuple if needs_axis else partial(for_misuse, misuse, loss),
            **Drawing(backward, [loss, prepared]).showing([loss], [prepared, *loss.inputs[:2], loss]),
        )
