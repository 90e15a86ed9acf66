from gradviz.kinds.non_leaf_parameter import NonLeafParameter
from gradviz.model.training import NonLeafRefused
from tests.kinds.facts import Script, blamed, edited, hear

EXAMPLES = ["condensed_images_scaled_leaf", "kinetics_rates_cast_to_double"]


def test_the_operation_after_the_leaf_is_blamed_and_moved_inside():
    script = Script("w = Parameter(start) * 0.1\noptimizer = SGD([w])")
    scaled = script.call("mul", "Parameter(start) * 0.1", script.parameter(None))
    (finding,) = hear(NonLeafParameter, [NonLeafRefused(script.site("SGD([w])"), "ValueError", scaled, ())])
    assert (blamed(finding), finding.names) == ("Parameter(start) * 0.1", ("w",))
    assert edited(finding) == ["w = Parameter(start * 0.1)"]
