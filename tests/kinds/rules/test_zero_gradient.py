import pytest

from gradviz.kinds.zero_gradient.rule import ZeroGradient
from gradviz.model.facts import End
from tests.kinds.facts import Script, blamed, hear, node_of, sgd

EXAMPLES = ["attention_pooled_sentiment"]
ADVICE_ONLY = {
    "house_price_mlp": "its data is badly scaled",
    "layer_norm_of_one_feature": "the intended place of the norm cannot be known",
    "centred_over_singleton_axis": "the intended axis cannot be known",
}


def training(op, norms):
    script = Script(f"import torch\nloss = w.{op}().sum()\nloss.backward()")
    weight = script.parameter("w", sgd())
    for step, norm in enumerate(norms):
        flat = script.call(op, f"w.{op}()", weight)
        backward = script.backward("loss.backward()", script.call("sum", f"w.{op}().sum()", flat), step, norm)
        node = node_of(backward, flat)
        node.incoming, node.outgoing = 1.0, (norm,)
        yield backward
    yield End(len(norms))


@pytest.mark.parametrize(
    ("op", "why"),
    [
        ("round", "a step function"),
        ("tanh", "saturated"),
        ("relu", "0 or below"),
        ("clamp_min", "its limits"),
    ],
)
def test_the_call_that_passes_on_only_zeros_is_blamed(op, why):
    (finding,) = hear(ZeroGradient, training(op, [0.0] * 6))
    assert blamed(finding) == f"w.{op}()" and why in finding.notes[0]


def test_zeros_that_go_away_are_withdrawn():
    assert hear(ZeroGradient, training("relu", [0.0] * 8 + [1.0])) == []
