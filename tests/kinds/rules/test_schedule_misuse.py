from gradviz.kinds.schedule_misuse.rule import ScheduleMisuse
from gradviz.model.training import Scheduler
from tests.kinds.facts import Script, blamed, hear, objective, review, sgd

EXAMPLES = ["leaf_plateau_watches_accuracy"]
LOOP = """
scheduler = StepLR(optimizer, 1)
for epoch in range(4):
    for x in data:
        loss.backward()
        optimizer.step()
        scheduler.step()
"""
DYING = [0.1**step for step in range(40)]


def heard(losses, rates):
    script, optimizer = Script(LOOP), sgd()
    optimizer.steps = len(rates)
    scheduler = Scheduler("StepLR", script.site("scheduler.step()"), optimizer, {}, 1, len(rates))
    course = objective(script, optimizer, script.parameter("w", optimizer), losses, rates)
    return hear(ScheduleMisuse, [scheduler, review(course)])


def test_a_rate_that_dies_in_the_first_epoch_is_blamed_on_the_step():
    (finding,) = heard([1.0] * 40, DYING)
    assert (finding.severity, blamed(finding), finding.step) == ("warning", "scheduler.step()", 4)
    assert finding.fixes[0].title == "Step the scheduler once for each epoch"


def test_it_is_only_a_note_once_the_loss_has_converged():
    (finding,) = heard([1.0] + [1e-3] * 39, DYING)
    assert finding.severity == "note"


def test_a_rate_that_reaches_zero_at_the_end_is_meant():
    assert heard([1.0] * 40, [1 - step / 39 for step in range(40)]) == []
