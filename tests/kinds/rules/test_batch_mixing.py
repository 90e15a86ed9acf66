from dataclasses import replace

from gradviz.kinds.batch_mixing import BatchMixing
from gradviz.model.experiments import SamplesMixed
from tests.kinds.facts import Script, blamed, hear

EXAMPLES = ["reviews_bigru_hidden_viewed"]


def test_a_layer_after_a_view_blames_the_view_and_a_sum_of_samples_is_left_alone():
    script = Script("x = load()\nrows = x.view(8, -1)\nF.linear(rows, w)\nx + x[order]")
    fact = SamplesMixed(
        call=script.call("linear", "F.linear(rows, w)"), data=script.call("load", "load()"), axis=1, size=8,
        sample=1, evidence="loader", operand=(8, 6), operand_axis=None, change=0.5, uses_parameters=True,
        reshaped_by=script.call("view", "x.view(8, -1)"), is_reduced=False, layer=True, row_per_sample=True,
        leaves=(),
    )  # fmt: skip
    assert [blamed(finding) for finding in hear(BatchMixing, [fact])] == ["x.view(8, -1)"]
    mixup = replace(fact, call=script.call("add", "x + x[order]"), reshaped_by=None, uses_parameters=False)
    assert hear(BatchMixing, [mixup, replace(fact, row_per_sample=False)]) == []
