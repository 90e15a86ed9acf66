"""Traces on a device with backward threads, streams, asserts and a limit on memory.

The programs run in processes of their own, since a device cannot be taken out of torch again.
"""

import pytest

from gradviz.capture.measure.failures import DEVICE_FAILED, NO_MEMORY
from tests.capture import device_cases
from tests.capture.device_programs import ASSERTING, BAD_STEP, FAULTS, SETTINGS, STEPS
from tests.capture.programs import needs_cuda
from tests.capture.simulated import results_of

TIERS = ("default", "light", "deep")
BLAMED = [["nonfinite", True]]


@pytest.fixture(scope="module", params=["sim", pytest.param("cuda", marks=needs_cuda)])
def programs(request, tmp_path_factory):
    return results_of("device_programs.py", request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    return results_of("device_limits.py", "sim", tmp_path_factory)


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    return results_of("device_cases.py", "sim", tmp_path_factory)


def sound(result):
    assert (result["fault"], result["failed_rules"], result["races"]) == (None, [], 0)
    return result


@pytest.mark.parametrize("case", device_cases.chosen(), ids=lambda case: case.name)
def test_case(case, problems):
    assert problems[case.path] is None, problems[case.path]


@pytest.mark.parametrize("name", [*SETTINGS, "asserting calls"])
def test_healthy_training_is_quiet_counted_and_unchanged(name, programs):
    result = sound(programs[f"{name} None"])
    assert (result["findings"], result["error"], result["steps"]) == ([], None, STEPS)
    assert result["is_unchanged"]
    assert name == "vectorised" or not any("thread" in each for each in result["blind_spots"])


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_nan_has_its_line_and_step(name, phase, programs):
    result = sound(programs[f"{name} {phase}"])
    assert (result["findings"], result["when"]) == (BLAMED, [[phase, BAD_STEP]])


@pytest.mark.parametrize("name", ASSERTING)
def test_a_nan_is_read_before_a_kernel_asserts_on_it(name, programs):
    result = sound(programs[f"{name} forward"])
    assert (result["findings"], result["when"]) == (BLAMED, [["forward", BAD_STEP]])
    assert "device-side assert" in result["error"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_other_faults_have_their_line(fault, programs):
    results = [result for name, result in programs.items() if name.split()[0] == fault.__name__]
    assert results
    assert all(sound(result)["findings"] == [[FAULTS[fault], True]] for result in results)


def test_a_light_trace_stays_awake_for_a_call_that_asserts(limits):
    assert sound(limits["light assert"])["findings"] == BLAMED


def test_a_light_trace_waits_for_side_streams_before_it_searches(limits):
    assert sound(limits["light side stream"])["when"] == [["forward", BAD_STEP]]


def test_a_light_trace_finds_one_fault_in_weights_that_it_sees_only_as_copies(limits):
    assert sound(limits["light replicas"])["when"] == [[None, BAD_STEP]]


def test_what_another_assert_has_lost_is_a_blind_spot(limits):
    assert DEVICE_FAILED in sound(limits["unrelated assert"])["blind_spots"]


@pytest.mark.parametrize(
    ("name", "default", "light"),
    [
        *(("classifier", 1, 1), ("with_a_zero_gradient", 1, 1), ("checkpointed", 1, 1)),
        *(("offloaded", 1, 1), ("steps_in_a_hook", 1, 1)),
        *(("data_parallel", 2, 1), ("binary", 2, 2), ("reentrant", 2, 1), ("gradient_penalty", 2, 1)),
    ],
)
def test_the_waits_of_an_ordinary_step(name, default, light, limits):
    assert sound(limits[f"waits {name} default"])["waits"] == [default]
    assert sound(limits[f"waits {name} light"])["waits"] == [light]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("loss", ["nll_loss", "transposed", "kl_div"])
def test_a_large_loss_barely_raises_the_peak(loss, dtype, limits):
    assert 1 <= limits["peaks"][f"{loss} torch.{dtype}"] <= 1.05


@pytest.mark.parametrize("period", [1, 7])
@pytest.mark.parametrize("tier", TIERS)
def test_a_check_that_gets_no_memory_is_skipped(tier, period, limits):
    healthy, faulty = (sound(limits[f"starved {phase} {tier} {period}"]) for phase in (None, "forward"))
    for result in (healthy, faulty):
        assert (result["is_unchanged"], result["steps"]) == (True, STEPS)
        assert NO_MEMORY in result["blind_spots"]
    assert healthy["findings"] == []
    assert faulty["when"][0] == ["forward", BAD_STEP]
    assert faulty["findings"][0][1] or " made " not in faulty["titles"][0]


@pytest.mark.parametrize("capture", ["0 hand", "6 hand", "6 compiler"])
@pytest.mark.parametrize("tier", TIERS)
def test_nothing_is_allocated_or_read_during_a_capture(tier, capture, limits):
    result = sound(limits[f"captured {tier} {capture}"])
    assert (result["own"], result["findings"]) == ([], [])
    assert result["theirs"] > 0
    assert "What runs in a CUDA graph was not seen." in result["blind_spots"]


@pytest.mark.parametrize("tier", TIERS)
def test_float64_is_not_needed(tier, limits):
    result = sound(limits[f"without float64 {tier}"])
    assert result["when"] == [["forward", BAD_STEP]]
    assert not any("could not be read" in each for each in result["blind_spots"])
