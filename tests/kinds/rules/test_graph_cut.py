import pytest

from gradviz.kinds.graph_cut.rule import GraphCut
from tests.kinds.facts import Script, blamed, edited, hear, sgd

EXAMPLES = ["triplet_face_embedder", "smooth_critic"]
ADVICE_ONLY = {
    "filter_hypernetwork": "the layer must be called in another way",
    "keypoint_bin_regressor": "argmax has no differentiable equal",
    "tabular_adversarial_training": "an integer cast has no differentiable equal",
    "multiview_scan_classifier": "its NumPy code must be rewritten",
}

NO_GRAPH = "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"


def failure(op, cutting, **fields):
    script = Script(f"h = w.exp()\nlost = {cutting}\nloss = lost.sum()\nloss.backward()")
    hidden = script.call("exp", "w.exp()", script.parameter("w", sgd()))
    loss = script.call("sum", "lost.sum()", script.call(op, cutting, hidden, grad=False, **fields), shape=())
    return script.backward("loss.backward()", loss, error=NO_GRAPH)


@pytest.mark.parametrize(
    ("op", "cutting", "dtype", "why"),
    [
        ("detach", "h.detach()", "float32", "gives the values without their graph"),
        ("tensor", "torch.tensor(h)", "float32", "copies the numbers into a new tensor"),
        ("argmax", "h.argmax()", "int64", "gives indices"),
        ("long", "h.long()", "int64", "gives integers"),
        ("gt", "h > 0", "bool", "gives true or false"),
    ],
)
def test_the_cut_behind_a_loss_with_no_graph_is_blamed(op, cutting, dtype, why):
    (finding,) = hear(GraphCut, [failure(op, cutting, dtype=dtype)])
    assert (finding.severity, blamed(finding)) == ("error", cutting)
    assert why in finding.title


def test_a_detach_is_dropped():
    assert edited(*hear(GraphCut, [failure("detach", "h.detach()")])) == ["lost = h"]


@pytest.mark.parametrize(
    ("line", "is_blamed"),
    [
        ("w.requires_grad = False", True),
        ("w.requires_grad_(False)", True),
        ("print('w.requires_grad = False')", False),
    ],
)
def test_a_freeze_is_read_from_the_syntax(line, is_blamed):
    script = Script(f"{line}\nloss = w.sum()\nloss.backward()")
    failed = script.backward("loss.backward()", script.call("sum", "w.sum()"), error=NO_GRAPH)
    (finding,) = hear(GraphCut, [failed])
    assert blamed(finding) == (line if is_blamed else "w.sum()")
