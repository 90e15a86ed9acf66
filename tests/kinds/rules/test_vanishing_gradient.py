import pytest

from gradviz.kinds.vanishing_gradient import VanishingGradient
from gradviz.model.facts import LeafUpdate, Update
from tests.kinds.facts import Script, hear, objective, review, sgd

EXAMPLES = ["credit_sigmoid_tower", "plain_deep_convnet"]
ADVICE_ONLY = dict.fromkeys(EXAMPLES, "the cure is another architecture")
LOOP = "for w in layers:\n    h = linear(h, w)\nloss.backward()\noptimizer.step()"


def training(factor, move):
    script, optimizer = Script(LOOP), sgd()
    weights, before = [script.parameter(f"layers[{at}]", optimizer, (3, 3)) for at in range(6)], ()
    for weight in weights:
        before = (script.call("linear", "linear(h, w)", *before, weight),)
    norms = {weight.leaf: factor ** (at - 5) for at, weight in enumerate(weights)}
    yield script.backward("loss.backward()", before[0], gradients=norms)
    use = LeafUpdate(weights[0].leaf, True, None, None, ratio=move)
    yield Update(script.site("optimizer.step()"), 0, optimizer, [use])
    yield review(objective(script, optimizer, weights[0], [1.0] * 40))


def test_the_starved_layers_are_named():
    (finding,) = hear(VanishingGradient, training(8.0, move=1e-7))
    assert finding.names == ("layers[0]", "layers[1]")


@pytest.mark.parametrize(("factor", "move"), [(1.5, 1e-7), (8.0, 1e-2)])
def test_a_gentle_slope_or_an_optimizer_that_rescales_is_fine(factor, move):
    assert hear(VanishingGradient, training(factor, move)) == []
