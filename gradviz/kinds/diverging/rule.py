from collections.abc import Hashable
from functools import partial

from gradviz.analysis import health, naming, progress, rates, words
from gradviz.analysis.rewrites.offer import changing, need, offers
from gradviz.kinds.base import Rule
from gradviz.kinds.diverging import causes
from gradviz.kinds.diverging.causes import Blowup, Cause
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.training import Activity, Objective, Review
from gradviz.report import Report, Symptom, mistrained
from gradviz.source.edits import Patch

MOST = 0.75

_ADVICE = {
    Cause.MAXIMIZE: "drop `maximize=True`; the optimizer then descends the loss",
    Cause.BATCH: "mend or skip such samples; `clip_grad_norm_` limits what any one batch can do",
    Cause.RUNAWAY: "check the sign of the loss and of the update, then try a lower learning rate",
    Cause.UNKNOWN: "if the data or the targets have grown, this can be normal; else try a lower rate",
    Cause.RECOVERED: "if it happens often, clip the gradients or lower the learning rate",
}


class Diverging(Rule):
    """The loss blows up and stays there, though every value is finite.

    A loss that rises is not enough, since targets may grow, as in reinforcement learning or a curriculum.
    The warning needs a cause that was seen:

    - a step that changed the weights by much of their size, after which the loss leapt. The culprit is the
      optimizer, and the edit tries the rate at which that step would have been of the usual size;
    - one batch far larger than those before and after it. The culprit is the line that first used it;
    - `maximize=True` on one of torch's losses;
    - growth by a thousand times, step after step, or to a hundred times the level of chance.

    Units that the blow-up has killed are given as evidence, and not reported by themselves. A spike that
    recovers, a rise with no cause in sight, and one run of a search in which others learn are notes. A range
    test is not reported. If the values overflow, the kind is `nonfinite`.
    """

    kind = "diverging"
    order = 120
    facts = (Review, Activity)
    spoils_weights = True

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._activity: dict[Hashable, Activity] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Activity):
            self._activity[fact.value.site, fact.value.module, fact.position] = fact
        elif isinstance(fact, Review):
            found = filter(None, map(causes.of_objective, fact.objectives))
            shown = {each.objective: each for each in found if each.cause is not Cause.SWEEP}
            self.restate({key: partial(self._finding, each, fact) for key, each in shown.items()})
            for objective, blowup in shown.items():
                leaves = objective.leaves
                self.explain(objective, Symptom.BLOWN_UP.of(leaves))
                reasons = Symptom.BAD_STEPS.of(leaves) | Symptom.WRONG_LOSS.of(leaves)
                self.yield_to(objective, mistrained(leaves) if _is_doubtful(blowup, fact) else reasons)

    def _finding(self, blowup: Blowup, review: Review) -> Finding:
        cause, objective, spike, kick = blowup.cause, blowup.objective, blowup.spike, blowup.kick
        outlier = spike.outlier if spike and cause in (Cause.BATCH, Cause.RECOVERED) else None
        kick = kick if cause is Cause.RATE else None
        made = rates.construction(objective) if cause in (Cause.RATE, Cause.MAXIMIZE) else None
        is_doubtful = _is_doubtful(blowup, review)
        level, peak, end = map(words.rounded, (blowup.level, blowup.peak, blowup.end))
        return self.finding(
            "note" if is_doubtful else "warning",
            _title(blowup),
            outlier.user if outlier else made or objective.site,
            label="first used here" if outlier else "made here" if made else "takes the steps",
            step=kick.step if kick else spike.step if spike else objective.sampled[0],
            names=[
                outlier and naming.operand_text(outlier.user, outlier.source),
                health.name_of(objective),
                objective.optimizer and objective.optimizer.name,
            ],
            related=[naming.mention(objective.site if made or outlier else None, "step", "takes the steps")],
            notes=[
                spike and health.describe_outlier(spike),
                rates.describe(kick) if kick else None,
                f"it went from {level} to {end}"
                + (f", by way of {peak}" if blowup.peak > 2 * blowup.end else ""),
                None if is_doubtful else self._dead_units(objective),
            ],
            help=[rates.advice(kick) if kick else _ADVICE[cause]],
            fixes=partial(_fixes, blowup),
        )

    def _dead_units(self, objective: Objective) -> str | None:
        since = (each for each in self._activity.values() if each.step > objective.sampled[0] + 2)
        worst = max(since, key=lambda each: each.flat / each.units, default=None)
        if worst is None or worst.flat < MOST * worst.units:
            return None
        units = f"{worst.flat} of the {worst.units} units of {naming.operation(worst.value)}"
        return f"by step {worst.step}, {units} had no slope on any sample"


def _title(blowup: Blowup) -> str:
    objective, spike = blowup.objective, blowup.spike
    loss = health.subject(objective)
    owner = words.code(objective.optimizer.name or objective.optimizer.kind) if objective.optimizer else None
    match blowup.cause:
        case Cause.MAXIMIZE:
            return f"{owner} has `maximize=True`, and drives {loss} up"
        case Cause.BATCH if spike:
            return f"one batch, in step {spike.step}, blew {loss} up, and it has not come back"
        case Cause.RECOVERED if spike:
            return f"{loss} spiked in step {spike.step}, and came back"
        case Cause.RATE:
            return f"the steps of {owner} are so large that {loss} blows up"
        case Cause.RUNAWAY:
            return f"{loss} grows without bound"
        case _:
            return f"{loss} is far above where it began"


def _is_doubtful(blowup: Blowup, review: Review) -> bool:
    """Where the same line has trained another model well, this may be one trial of a search."""
    if blowup.cause in (Cause.UNKNOWN, Cause.RECOVERED):
        return True
    objective = blowup.objective
    alike = (each for each in review.objectives if each.site.frames[:1] == objective.site.frames[:1])
    others = [each for each in alike if each.losses and each.leaves.isdisjoint(objective.leaves)]
    return any(progress.course(each).trend == "falling" for each in others)


def _fixes(blowup: Blowup) -> tuple[Fix, ...]:
    if blowup.cause is Cause.RATE and blowup.kick:
        return offers(partial(rates.lower, blowup.objective, blowup.kick))
    return offers(partial(_minimize, blowup.objective)) if blowup.cause is Cause.MAXIMIZE else ()


def _minimize(objective: Objective) -> Fix:
    patch = Patch()
    patch.replace(need(rates.written(objective, "maximize", True)), "False")
    return changing(patch, "Minimize the loss", "Every step goes the other way.")
