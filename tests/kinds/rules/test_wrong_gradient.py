import pytest

from gradviz.kinds.wrong_gradient import WrongGradient
from gradviz.model.experiments import DerivativeTested, FunctionTested
from tests.kinds.facts import Script, blamed, edited, hear

EXAMPLES = ["pruned_linear_backward_transposed"]


@pytest.mark.parametrize(
    ("seen", "severities"),
    [({}, ["warning"]), ({"passes_on": True}, ["note"]), ({"jumps": True}, []), ({"error": 0.001}, [])],
)
def test_a_function_is_judged_by_what_it_computes(seen, severities):
    call = Script("y = Cube.apply(x)").call("Cube", "Cube.apply(x)")
    slopes = {"measured": 3.0, "claimed": 2.0, "error": 0.33, "rounding": 0.01}
    fact = FunctionTested(call=call, returned_by=None, position=0, leaf=None, **slopes | seen)
    assert [finding.severity for finding in hear(WrongGradient, [fact])] == severities


def test_a_derivative_is_blamed_only_if_its_graph_accounts_for_the_difference():
    script = Script("(d,) = torch.autograd.grad(y, t)\nloss.backward()")
    seen = {
        "call": script.call("grad", "torch.autograd.grad(y, t)"),
        "backward": script.site("loss.backward()"),
    }
    seen |= {"leaves": (), "claimed": 1.0, "mended": 2.0, "error": 0.5}
    (finding,) = hear(WrongGradient, [DerivativeTested(measured=2.0, **seen)])
    assert blamed(finding) == "torch.autograd.grad(y, t)"
    assert edited(finding) == ["(d,) = torch.autograd.grad(y, t, create_graph=True)"]
    assert hear(WrongGradient, [DerivativeTested(measured=1.1, **seen)]) == []
