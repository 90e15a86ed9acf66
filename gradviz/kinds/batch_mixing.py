from functools import partial

from gradviz.analysis import naming, words
from gradviz.kinds.base import Rule
from gradviz.model.experiments import SamplesMixed
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding, Severity
from gradviz.model.operators import Trait
from gradviz.model.records import Value
from gradviz.report import Symptom

_EVIDENCE = {
    "loader": "the `DataLoader` put its {size} samples there",
    "indices": "its {size} rows were picked by shuffled indices",
    "shift": "the targets are shifted along the next axis, which is therefore time",
    "targets": "the loss has one row for each of its {size} indices",
    "rows": "the loss has one row for each of its {size} rows",
}


class BatchMixing(Rule):
    """One sample's output depends on the other samples of its batch.

    Only a [deep trace](../deep.md) finds this. It plays the forward pass twice more: with one sample changed,
    and with all the others changed. An element that changes both times mixes them. The usual causes are a
    `view` where a `transpose` was needed, a softmax along the wrong axis, and a missing `batch_first=True`.
    Such a model trains, but learns from the wrong samples, and gives other results at another batch size.

    Only a layer or a softmax that runs along the batch, or after such a `view`, gets a warning. Batch
    normalisation, mixup, in-batch negatives and messages along the edges of a graph are left alone.
    A statistic of the batch that goes on into a layer gets a note. So does attention between
    samples that have no sequence of their own, or in a model that also attends along that sequence.

    The culprit is the `view`, or else the operation that mixes.
    """

    kind = "batch-mixing"
    order = 131
    facts = (SamplesMixed,)
    needs_experiment = True

    def observe(self, fact: Fact) -> None:
        if not isinstance(fact, SamplesMixed) or (severity := _severity(fact)) is None:
            return
        culprit = (
            fact.call if fact.is_reduced and not _is_false_batch(fact) else fact.reshaped_by or fact.call
        )
        evidence = (
            f"with sample {fact.sample} of {words.code(naming.text_of(fact.data))} changed, and then the "
            f"others, the same elements of {naming.operation(fact.call)} changed, "
            f"by up to {words.rounded(fact.change)}"
        )
        if not self.support(culprit, evidence):
            # The calls after the first that mixes are only more of the same.
            cause = frozenset(fact.leaves), severity
            self.add(cause, partial(self._finding, fact, severity, culprit, evidence), count=1)
            self.yield_to(cause, Symptom.WRONG_LOSS.of(fact.leaves))

    def _finding(self, fact: SamplesMixed, severity: Severity, culprit: Value, evidence: str) -> Finding:
        shape, is_reshaped = words.shape(fact.operand), culprit is not fact.call
        if is_reshaped:
            title = f"{naming.quoted(culprit)} puts values of different samples into one row"
            advice = (
                "`view` and `reshape` keep the order of the elements: `transpose` the batch axis into place"
            )
        else:
            what = naming.operation(culprit) if naming.in_library_module(culprit) else naming.quoted(culprit)
            title = f"{what} runs along the batch, so each sample's result depends on the others"
            advice = (
                "if that is not meant, choose another axis"
                if fact.is_reduced
                else "choose another `dim`"
                if not fact.uses_parameters and not fact.call.op.has(Trait.ATTENTION)
                else "check the order of axes that the layer expects, and its `batch_first`"
            )
        axis, reason = fact.operand_axis, _EVIDENCE[fact.evidence].format(size=fact.size)
        return self.finding(
            severity,
            title,
            culprit,
            label="the samples mix here",
            step=fact.call.step,
            names=[naming.name_of(culprit), naming.module_of(culprit), naming.name_of(fact.data)],
            related=[naming.mention(fact.call, "mixed", "combines them") if is_reshaped else None],
            notes=[
                evidence,
                f"its operand is {shape}, and no axis of that is the batch any more"
                if axis is None
                else f"its operand is {shape}, with the samples along axis {axis}",
                f"axis {fact.axis} of the data counts as the batch: {reason}",
                "this may be meant, as in attention over a set or between datapoints"
                if fact.is_aimed
                else None,
            ],
            help=[advice],
        )


def _is_false_batch(fact: SamplesMixed) -> bool:
    """Whether a view has a row for each sample, and yet its rows are not the samples."""
    return fact.reshaped_by is not None and fact.operand[:1] == (fact.size,)


def _severity(fact: SamplesMixed) -> Severity | None:
    op = fact.call.op
    if not fact.row_per_sample:
        return None
    if fact.is_aimed:
        return "note"
    if fact.is_reduced and fact.layer and _is_false_batch(fact):
        return "warning"
    if fact.is_reduced and not op.has(Trait.ALONG_AN_AXIS):
        return "note" if fact.layer and fact.evidence not in ("targets", "rows") else None
    if fact.reshaped_by and fact.uses_parameters:
        return "warning"
    is_pairwise = (op.has(Trait.LAYER) and not fact.uses_parameters) or (
        fact.operand == (fact.size, fact.size) and not fact.layer
    )
    if not op.has(Trait.ALONG_AN_AXIS) or is_pairwise:
        return None
    return "warning" if fact.evidence != "rows" or op.has(Trait.SOFTMAX) else "note"
