"""FSDP2 and tensor parallelism on two real processes, over gloo on loopback."""

import json
from pathlib import Path

import pytest

from gradviz.ranks.folders import load_folder
from tests.ranks.test_torchrun import torchrun

each_way = pytest.mark.parametrize("shard", ["fsdp", "tensor_parallel", "dtensors_throughout", "rows_apart"])
each_reading = pytest.mark.parametrize("reading", ["early", "late"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torchrun(Path(__file__).with_name("sharded.py"), cwd=(folder := tmp_path_factory.mktemp("sharded")))
    return folder


def results_in(folder):
    return [json.loads((folder / f"results-{rank}.json").read_text()) for rank in (0, 1)]


@each_way
@each_reading
def test_a_healthy_job_gets_the_same_bits_from_the_same_collective_calls(folder, shard, reading):
    for results in results_in(folder):
        assert results[f"{shard}-healthy-{reading}"] == results[f"{shard}-plain"]
        assert results[f"{shard}-plain"]["collectives"] > 0
    trace = load_folder(folder / f"{shard}-healthy-{reading}")
    assert (trace.findings, trace.fault, trace.steps) == ((), None, 6)
    assert not any("could not be read" in each for each in trace.blind_spots)


@each_way
@each_reading
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_nan_has_its_rank_and_line(folder, shard, reading, phase):
    (finding,) = load_folder(folder / (run := f"{shard}-{phase}-{reading}")).findings
    assert (finding.rank, finding.received_by, finding.step, finding.phase) == (1, (0,), 4, phase)
    assert finding.culprit.source.endswith("# culprit")
    for results in results_in(folder):
        assert results[run]["collectives"] == results[f"{shard}-plain"]["collectives"]


def test_a_light_trace_does_not_read_the_weights_that_fsdp_has_freed(folder):
    trace = load_folder(folder / "fsdp-light")
    assert any("light trace followed" in each for each in trace.blind_spots)
    assert (trace.fault, trace.findings[0].rank, trace.findings[0].step) == (None, 1, 40)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("no rate", "unchanged"),
        ("gathered", "fills tensors that have no graph"),
        ("detached", "`hidden.detach()` gives the values without their graph"),
        ("not cleared", "uses gradients that step 0 already used"),
    ],
)
def test_a_fault_that_raises_nothing_is_found_under_fsdp(folder, fault, said):
    for results in results_in(folder):
        (title,) = results[fault]["findings"]
        assert said in title


@pytest.mark.parametrize("run", ["none", "deep"])
def test_the_same_loop_without_a_fault_is_quiet(folder, run):
    for results in results_in(folder):
        assert not results[run]["findings"]
        assert not any("Error" in each for each in results[run]["blind"])
