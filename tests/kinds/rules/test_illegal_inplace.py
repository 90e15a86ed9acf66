import pytest

from gradviz.kinds.illegal_inplace import IllegalInplace
from gradviz.model.facts import FailedCall
from tests.kinds.facts import Script, edited, hear

EXAMPLES = ["detection_head_priors", "grouped_regression_loss"]


def failure(**fields):
    script = Script("part = w.chunk(2)\npart.add_(1)")
    view = script.call("chunk", "w.chunk(2)", script.parameter("w"))
    write = script.call("add_", "part.add_(1)", view)
    return FailedCall(call=write, error="RuntimeError: modified inplace", writes=True, target=view, **fields)


@pytest.mark.parametrize(
    ("fields", "what"),
    [
        ({"view_kind": "MULTI_OUTPUT_NODE"}, "one of several views that a single call returned"),
        ({"view_kind": "NEW_IN_TORCH"}, "a view that autograd cannot follow"),
        ({"overlapping": True}, "an expanded view whose elements share memory"),
        ({"inference": True}, "which was made in inference mode"),
    ],
)
def test_the_objection_is_named_and_the_write_made_anew(fields, what):
    (finding,) = hear(IllegalInplace, [failure(**fields)])
    assert finding.title == f"`part.add_(1)` writes in place to `part`, {what}"
    assert edited(finding) == ["part = part.add(1)"]
