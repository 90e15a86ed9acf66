from dataclasses import replace

from gradviz.kinds.future_leak import FutureLeak
from gradviz.model.experiments import FutureSeen
from tests.kinds.facts import Script, blamed, hear

EXAMPLES = ["melody_float_mask_only_adds_one"]


def test_it_is_a_warning_only_where_the_model_shows_that_it_is_meant_to_be_causal():
    script = Script("x = load()\nh = x.cumsum(1).flip(1)")
    fact = FutureSeen(
        call=script.call("flip", "x.cumsum(1).flip(1)"), data=script.call("load", "load()"), axis=1, size=8,
        position=5, earlier=2, change=0.5, shift=1, sign=None, is_masked=False, mask=None, mask_adds=None,
        is_sampled=False,
    )  # fmt: skip
    (finding,) = hear(FutureLeak, [fact])
    assert (finding.severity, blamed(finding)) == ("warning", "x.cumsum(1).flip(1)")
    for doubt in ({"shift": None}, {"is_sampled": True}):
        assert [each.severity for each in hear(FutureLeak, [replace(fact, **doubt)])] == ["note"]
