import pytest

from gradviz.kinds.dead_units import DeadUnits
from gradviz.model.training import Activity
from tests.kinds.facts import Script, blamed, hear, objective, review, sgd

EXAMPLES = ["tagger_prior_bias_on_every_layer"]
ADVICE_ONLY = {
    "tagger_prior_bias_on_every_layer": "the right initial value cannot be known",
    "weather_raw_units_saturate_tanh": "its data is badly scaled",
}
LOOP = "loss = linear(w.relu(), v)\nloss.backward()\noptimizer.step()"
FLAT, CONVERGED = [1.0] * 40, [0.8**step for step in range(40)]


def training(flat, losses):
    script, optimizer = Script(LOOP), sgd()
    weight, last = script.parameter("w", optimizer), script.parameter("v", optimizer)
    hidden = script.call("relu", "w.relu()", weight)
    yield Activity(hidden, 1, 64, flat, looks=2)
    yield script.backward("loss.backward()", script.call("linear", "linear(w.relu(), v)", hidden, last))
    yield review(objective(script, optimizer, weight, losses))


def test_a_mostly_dead_layer_under_a_flat_loss_is_blamed():
    (finding,) = hear(DeadUnits, training(60, FLAT))
    assert (finding.severity, blamed(finding)) == ("warning", "w.relu()")
    assert finding.title.startswith("60 of the 64 units")


@pytest.mark.parametrize(("flat", "losses"), [(36, FLAT), (60, CONVERGED)])
def test_it_takes_both_dead_units_and_harm(flat, losses):
    assert hear(DeadUnits, training(flat, losses)) == []
