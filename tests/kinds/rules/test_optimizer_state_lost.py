import pytest

from gradviz.kinds.optimizer_state_lost.rule import OptimizerStateLost
from gradviz.model.records import OptimizerRecord
from tests.kinds.facts import Script, blamed, hear

EXAMPLES = ["fraud_partial_fit_new_adam", "translator_resume_erases_moments"]
ADVICE_ONLY = dict.fromkeys(EXAMPLES, "the construction is inside a function that is called again")
LOOP = "for x in data:\n    optimizer = Adam(weights)\n    optimizer.step()"


def training(has_moments=True, is_reset=False):
    script = Script(LOOP)
    weight, site = script.parameter("w"), script.site("Adam(weights)")
    for step in range(5):
        weight.leaf.written_in = step if is_reset else -1
        optimizer = OptimizerRecord("Adam", "optimizer", made_at=site, began_afresh=has_moments)
        yield script.update("optimizer.step()", optimizer, weight, step=step)


def test_an_optimizer_for_each_batch_is_made_once():
    (finding,) = hear(OptimizerStateLost, training())
    assert (finding.severity, blamed(finding)) == ("warning", "Adam(weights)")
    assert finding.fixes[0].title == "Make the optimizer once"


@pytest.mark.parametrize("twin", [{"has_moments": False}, {"is_reset": True}])
def test_nothing_is_lost_with_no_moments_or_with_other_weights(twin):
    assert hear(OptimizerStateLost, training(**twin)) == []
