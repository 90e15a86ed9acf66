import pytest

from gradviz.kinds.loss_misuse.rule import LossMisuse
from gradviz.model.facts import Distribution, LossCall
from tests.kinds.facts import Script, edited, hear

EXAMPLES = ["speech_ctc_time_axis", "flower_species"]

ONE, MORE = (1.0, 1.0), (3.0, 5.0)


def call(loss, maker, given, target=None):
    script = Script(f"p = F.{maker}(w)\nloss = F.{loss}(p, y)")
    prediction = script.call(maker, f"F.{maker}(w)", script.parameter("w"), shape=(4, 3))
    wanted = script.call("zeros", "y", shape=(4, 3))
    value = script.call(loss, f"F.{loss}(p, y)", prediction, wanted, shape=())
    return LossCall(
        value, Distribution(prediction, *given), target and Distribution(wanted, *target), 1, "mean"
    )


@pytest.mark.parametrize(
    ("fact", "problem", "line"),
    [
        (
            call("nll_loss", "softmax", (0.1, 0.9, (MORE, ONE), (MORE, MORE))),
            "`p` holds probabilities",
            "p = F.log_softmax(w)",
        ),
        (
            call("nll_loss", "linear", (-2, 2, (), (MORE, MORE))),
            "`p` holds raw scores",
            "loss = F.nll_loss(p.log_softmax(dim=1), y)",
        ),
        (call("cross_entropy", "softmax", (0.1, 0.9, (MORE, ONE))), "expects raw scores", "p = w"),
        (
            call("nll_loss", "log_softmax", (-3, -1, (), (ONE, MORE))),
            "its classes are on axis 1",
            "p = F.log_softmax(w, dim=1)",
        ),
        (
            call("kl_div", "log_softmax", (-3, -1, (), (MORE, ONE)), (-3, -1, (), (MORE, ONE))),
            "lies outside [0, 1]",
            "loss = F.kl_div(p, y, log_target=True)",
        ),
    ],
)
def test_what_a_loss_was_given_is_told_from_its_values(fact, problem, line):
    (finding,) = hear(LossMisuse, [fact])
    assert problem in finding.title and edited(finding) == [line]


def test_log_probabilities_over_the_classes_are_right():
    assert hear(LossMisuse, [call("nll_loss", "log_softmax", (-3, -1, (), (MORE, ONE)))]) == []
