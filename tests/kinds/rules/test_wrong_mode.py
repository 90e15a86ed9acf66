import pytest

from gradviz.kinds.wrong_mode.rule import WrongMode
from gradviz.model.facts import End
from gradviz.model.records import ModuleRecord
from gradviz.model.training import Layer, ModeSwitch
from tests.kinds.facts import Script, blamed, hear, sgd

EXAMPLES = ["pump_sanity_check_leaves_eval", "yield_functional_dropout_in_validation"]
LOOP = "net.eval()\nscore = net(held_out)\nloss = net(x)\nloss.backward()\noptimizer.step()"


def training(is_evaluated=True, steps=4):
    script, optimizer = Script(LOOP), sgd()
    net, dropout = ModuleRecord("Net", "net"), ModuleRecord("Dropout", "net.drop")
    weight, layers = script.parameter("net.weight", optimizer), [Layer(dropout, False, True)]
    yield ModeSwitch(script.site("net.eval()"), 0, net, False, layers, {net, dropout}, {weight.leaf})
    score, loss = (
        script.call("linear", each, weight, evaluated=True) for each in ("net(held_out)", "net(x)")
    )
    score.module = loss.module = net
    for step in range(steps):
        yield script.backward("loss.backward()", loss, step, recent=[score] * is_evaluated + [loss])
        yield script.update("optimizer.step()", optimizer, weight, step=step)
    yield End(steps)


def test_an_evaluation_that_is_never_undone_is_blamed():
    (finding,) = hear(WrongMode, training())
    assert (finding.severity, blamed(finding), finding.count) == ("warning", "net.eval()", 4)


@pytest.mark.parametrize("twin", [{"is_evaluated": False}, {"steps": 1}])
def test_eval_mode_that_was_set_for_training_or_is_brief_is_no_fault(twin):
    assert hear(WrongMode, training(**twin)) == []
