from functools import partial

from gradviz.analysis import health, naming, words
from gradviz.kinds.base import Rule
from gradviz.kinds.schedule_misuse import causes
from gradviz.kinds.schedule_misuse.causes import Cause, Misuse
from gradviz.kinds.schedule_misuse.fixes import for_misuse
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding
from gradviz.model.records import OptimizerRecord
from gradviz.model.training import Review, Scheduler
from gradviz.report import Report, Symptom

_PER_EPOCH = "if its settings count epochs, give them in batches, or step it after the loop over the batches"


class ScheduleMisuse(Rule):
    """A scheduler is stepped at the wrong rate or watches a metric the wrong way.

    A scheduler counts its own steps, and does not know whether they are batches or epochs. It is a warning
    when:

    - the rate is under a thousandth of its peak for most of the run, and the loss has not converged;
    - a cosine that is as long as the loop over epochs is stepped for every batch;
    - a plan that is as long as the run's batches is stepped for every epoch;
    - `ReduceLROnPlateau` cuts the rate while its metric does nothing but follow the falling loss.

    A rate that dies with no such evidence is a note. One that reaches 0 at the
    end, warm restarts, and cuts after convergence are not reported.

    The culprit is the scheduler's step, or its construction where the mode is wrong.
    """

    kind = "schedule-misuse"
    order = 115
    facts = (Scheduler, Review)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._schedulers: dict[OptimizerRecord | None, list[Scheduler]] = {}

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Scheduler):
            self._schedulers[fact.optimizer] = [*self._schedulers.get(fact.optimizer, [])[-3:], fact]
        elif isinstance(fact, Review):
            self._schedulers = {o.optimizer: self._schedulers.get(o.optimizer, []) for o in fact.objectives}
            found = {}
            for objective in fact.objectives:
                busiest = max(
                    self._schedulers[objective.optimizer], key=lambda each: each.steps, default=None
                )
                misuse = causes.of_objective(objective, busiest)
                if misuse and (fact.is_final or misuse.cause is not Cause.UNDERRUN):
                    found[objective] = partial(self._finding, misuse)
            self.restate(found)
            for objective in found:
                self.explain(objective, Symptom.NO_STEPS.of(objective.leaves))

    def _finding(self, misuse: Misuse) -> Finding:
        objective, scheduler = misuse.objective, misuse.scheduler
        made = scheduler and causes.construction(scheduler)
        title, note, advice = _wording(misuse)
        stepped = scheduler.site if scheduler else objective.site
        is_setting = misuse.cause is Cause.WRONG_WAY and made is not None
        return self.finding(
            "warning" if misuse.is_sure else "note",
            title,
            made if made and is_setting else stepped,
            label="made here" if is_setting else "sets the rate" if scheduler else "changes next to nothing",
            step=misuse.step,
            names=[objective.optimizer and objective.optimizer.name],
            related=[
                naming.mention(stepped, "step", "is given the metric")
                if is_setting
                else naming.mention(made, "created", "made here")
            ],
            notes=[
                note,
                health.describe_course(objective),
            ],
            help=[advice],
            fixes=partial(for_misuse, misuse),
        )


def _wording(misuse: Misuse) -> tuple[str, str | None, str]:
    objective, scheduler = misuse.objective, misuse.scheduler
    rates = [rate or 0.0 for rate in objective.rates]
    fall = f"from {words.rounded(max(rates))} to {words.rounded(rates[-1])}"
    spent = f"is spent by step {misuse.step} of {objective.sampled[-1] + 1}"
    if scheduler is None:
        return (
            f"the learning rate {spent}",
            f"it fell {fall}",
            "none of torch's schedulers set it, so look at your own or a library's: does it count epochs?",
        )
    name, planned = words.code(scheduler.kind), causes.planned_steps(scheduler)
    pace = f"it was stepped {scheduler.steps:,} times in {words.counted(scheduler.optimizer.steps, 'update')}"
    match misuse.cause:
        case Cause.WRONG_WAY:
            mode, first, last = scheduler.settings["mode"], scheduler.metrics[0], scheduler.metrics[-1]
            wanted, went, other = ("fall", "rose", "max") if mode == "min" else ("rise", "fell", "min")
            return (
                f"{name} waits for its metric to {wanted}, and cuts the learning rate {fall}",
                f"the metric {went}, from {words.rounded(first)} to {words.rounded(last)}",
                f'if that is the way it should go, pass `mode="{other}"`',
            )
        case Cause.OVERRUN:
            title = f"{name} has run its whole course after {words.counted(planned, 'batch')}"
            return title, f"{pace}, so the rate swings up and down", _PER_EPOCH
        case Cause.UNDERRUN:
            title = f"{name} is planned for {planned:,} steps, and gets through only {scheduler.steps:,}"
            return title, pace, "step it after every update, inside the loop over the batches"
        case _:
            advice = (
                "check its `mode`, `patience` and `min_lr`" if "mode" in scheduler.settings else _PER_EPOCH
            )
            return f"{name} takes the learning rate {fall}: it {spent}", pace, advice
