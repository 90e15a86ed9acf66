import math
from dataclasses import replace

import pytest

from gradviz.kinds.nonfinite.growth import Growth, Growths
from gradviz.kinds.nonfinite.origins import Origin
from gradviz.kinds.nonfinite.rule import Nonfinite
from gradviz.model.facts import Damage
from gradviz.model.records import BadElements, Sample, Taint
from gradviz.model.steps import Glance
from tests.kinds.facts import Script, edited, hear

EXAMPLES = ["speech_ctc_padded", "exposure_srgb_curve", "air_quality_tabular"]
ADVICE_ONLY = {"speech_ctc_loud": "its data is badly scaled"}


def damage(op, at=0.0, phase="forward", to="loss", nan=False, names=(), step=0):
    script = Script(f"import torch\nx = w.tanh()\ny = x.{op}()\ny.backward()")
    given = script.call("tanh", "w.tanh()", script.parameter("w"))
    value = script.call(op, f"x.{op}()", given)
    bad = BadElements(nan, not nan, 3, (0,), math.inf, (), "float32")
    samples, node = (Sample("", given, at, at, at, (3,)),), "Node" if phase == "backward" else None
    taint = Taint(value, phase, step, bad=bad, has_nan=nan, samples=samples, node=node)
    return Damage(taint=taint, to=to, site=script.site("y.backward()"), step=step, names=names)


@pytest.mark.parametrize(
    ("fact", "why", "line"),
    [
        (damage("log"), "log of 0", "y = x.clamp(min=1e-8).log()"),
        (damage("log", -5.0, nan=True), "log of a negative number", None),
        (damage("exp", 99.0), "exp of 99 overflows float32", "y = x.clamp(max=30).exp()"),
        (damage("acos", 2.0, nan=True), "acos of 2, outside (-1, 1)", None),
        (damage("std", nan=True), "the std of a single value is 0/0", "y = x.std(correction=0)"),
        (damage("square", 1e30), "overflow in float32, whose largest number is 3.4e38", None),
        (
            damage("sqrt", phase="backward"),
            "the slope of sqrt at 0 is infinite",
            "y = x.clamp(min=1e-8).sqrt()",
        ),
        (
            damage("linalg_vector_norm", phase="backward"),
            "the slope of vector_norm is undefined where the length is 0",
            None,
        ),
    ],
)
def test_the_reason_for_a_birth(fact, why, line):
    (finding,) = hear(Nonfinite, [fact])
    assert finding.title.endswith(": " + why) and finding.phase == fact.taint.phase
    assert (edited(finding) if finding.fixes else [None]) == [line]


def test_later_damage_joins_the_finding_and_replaces_the_word_of_gradients():
    first = damage("log", to="gradient", names=("a.weight",))
    later = replace(first, to="parameter", step=1)
    (finding,) = hear(Nonfinite, [first, later, replace(later, to="buffer", names=("a.mean",))])
    assert finding.count == 2
    assert finding.notes[-2:] == (
        "since step 1, `a.weight` is not finite; make the model again before you go on",
        "the damage also reached `a.mean`, in step 1",
    )
    assert not any("gradient" in note for note in finding.notes)


@pytest.mark.parametrize(
    ("op", "phase", "doubtful"),
    [
        ("zeros", "input", True),
        ("empty", "input", True),
        ("tensor", "input", False),
        ("log", "forward", False),
    ],
)
def test_values_that_no_call_made_may_be_another_rank_s(op, phase, doubtful):
    (finding,) = hear(Nonfinite, [damage(op, phase=phase)])
    assert (finding.may_be_received is True) == doubtful


def test_every_origin_can_be_put_into_words():
    slots = {
        "function": "f",
        "root": "r",
        "operand": "0",
        "dtype": "d",
        "limit": "",
        "eps": 0.0,
        "ignored": "i",
    }
    assert [origin for origin in Origin if not origin.why.format(**slots)] == [Origin.UNKNOWN]
    assert all("{" not in origin.advice for origin in Origin)


@pytest.mark.parametrize(("steps", "since"), [((4, 5, 6), None), ((4, 5, 20), 4)])
def test_sampled_passes_are_not_passed_off_as_steps_in_a_row(steps, since):
    growths, site = Growths(), damage("log").site
    for step, loss in zip(steps, (1.0, 1e2, 1e4), strict=True):
        growths.note_pass(Glance(site, step, loss, 1.0, {}))
    factors = pytest.approx((100, 100 ** (1 / (steps[2] - steps[1]))))
    assert growths.sudden(21) == Growth(True, [1.0, 1e2, 1e4], since, factors=factors)
