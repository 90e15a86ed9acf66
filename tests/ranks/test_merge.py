import pytest
from msgspec.structs import replace

from gradviz.model import storage
from gradviz.model.findings import Finding, PathStop
from gradviz.model.health import Health, Replica
from gradviz.model.places import Place
from gradviz.model.storage import TraceFileError
from gradviz.model.trace import FailedRule, TraceData
from gradviz.ranks import folders
from gradviz.ranks.merge import name_ranks
from gradviz.ranks.process import Process
from gradviz.ranks.received import MAY_BE_RECEIVED
from gradviz.render.summary import is_all_clear
from gradviz.render.text import render_text


def finding(kind="graph-cut", line=3, step=0, folder="/node0", severity="error"):
    place = Place(file=f"{folder}/train.py", line=line)
    return Finding(id="1", kind=kind, severity=severity, title=folder, culprit=place, step=step)


def nan(step, line=5, phase="forward", count=1):
    found = finding("nonfinite", line, step)
    birth = PathStop(
        state="born", phase=phase, op="log", name=None, place=found.culprit, step=step, nan=count
    )
    return replace(found, phase=phase, path=(birth,))


def arrival(step):
    return replace(nan(step, line=9, phase="backward", count=None), may_be_received=True)


def bad_input(step, line=7, unseen=True):
    return replace(nan(step, line, phase="input"), may_be_received=unseen)


@pytest.fixture
def save(tmp_path):
    def save_rank(rank, *findings, world_size=4, job="job", attempt=0, **fields):
        fields = {"id": str(rank), "status": "finished", "backward_calls": 1, "operations": 1} | fields
        process = Process(rank, world_size, job, attempt)
        path = folders.destination(tmp_path, process)
        storage.save(process.stamp(TraceData(findings=findings, **fields)), path)
        return path

    return save_rank


@pytest.fixture
def merge(tmp_path):
    return lambda: folders.load_folder(tmp_path)


def blame(trace):
    return [(each.culprit.line, each.rank, each.ranks, each.received_by) for each in trace.findings]


def test_the_same_fault_on_every_rank_is_one_finding(save, merge):
    for rank in range(4):
        save(rank, finding(step=2 if rank == 3 else 5, folder=f"/node{rank}"))
    assert blame(merge()) == [(3, 3, (0, 1, 2, 3), ())]
    assert "on every rank" in render_text(merge())


@pytest.mark.parametrize(
    ("seen", "apart", "expected"),
    [
        ([], 0.0, []),
        ([], 0.1, [("ranks-differ", "warning", 9)]),
        ([finding("ranks-differ", severity="note")], 0.0, []),
        ([finding("ranks-differ", severity="note")], 0.1, [("ranks-differ", "warning", 3)]),
        ([finding("unused-parameter")], 0.1, [("unused-parameter", "error", 3)]),
    ],
)
def test_checksums_decide_whether_the_ranks_differ(seen, apart, expected, save, merge):
    for rank in range(2):
        step = Place(file="/node0/train.py", line=9)
        replica = Replica(place=step, names=("w",), steps=(0, 1), checksums=(1.0, 2.0 + rank * apart))
        save(rank, *seen, world_size=2, health=Health(replica=replica))
    assert [(each.kind, each.severity, each.culprit.line) for each in merge().findings] == expected


def test_the_steps_after_the_last_checksum_are_a_blind_spot(save, merge):
    replica = Replica(place=Place(), names=("w",), steps=(0, 96), checksums=(1.0, 2.0))
    for rank, steps in enumerate([120, 116]):
        save(rank, world_size=2, steps=steps, health=Health(replica=replica))
    assert "last compared after step 96, and they took from 116 to 120 steps" in merge().blind_spots[0]


def test_two_causes_on_one_line_stay_two(save, merge):
    for rank in range(2):
        save(rank, finding(), finding())
    assert blame(merge()) == [(3, 0, (0, 1), ())] * 2
    assert len({each.id for each in merge().findings}) == 2


def test_findings_are_ordered_by_severity_and_then_by_step(save, merge):
    save(0, finding(line=1, step=7), finding(line=2, severity="warning"))
    save(1, finding(line=3, step=6))
    assert [each.culprit.line for each in merge().findings] == [3, 1, 2]


def test_ranks_that_made_a_nan_are_told_from_those_that_received_it(save, merge):
    for rank, found in enumerate([arrival(4), nan(4), arrival(4), nan(4)]):
        save(rank, found)
    assert blame(merge()) == [(5, 1, (1, 3), (0, 2))]
    assert "ranks 0, 2 only received" in render_text(merge())


def test_values_that_arrive_in_the_forward_pass_are_received_but_bad_data_is_not(save, merge):
    save(0, bad_input(4))
    save(1, nan(4))
    save(2, bad_input(4, line=8))
    save(3, bad_input(4, line=2, unseen=False))
    assert blame(merge()) == [(5, 1, (1,), (0, 2)), (2, 3, (3,), ())]


def test_uninitialised_memory_that_no_rank_filled_is_the_maker(save, merge):
    save(0, arrival(4), world_size=2)
    save(1, bad_input(4), world_size=2)
    assert blame(merge()) == [(7, 1, (1,), (0,))]
    assert "unknown" not in render_text(merge())


def test_a_trace_from_before_the_field_is_merged_by_its_note(save, merge):
    save(0, replace(nan(4, line=9), notes=(MAY_BE_RECEIVED,)), world_size=2)
    save(1, nan(4), world_size=2)
    assert blame(merge()) == [(5, 1, (1,), (0,))]


def test_a_rule_that_failed_on_any_rank_has_failed_in_the_merge(save, merge):
    failed = (FailedRule(kind="graph-cut", fault="KeyError"),)
    for rank in range(4):
        save(rank, failed_rules=failed if rank > 1 else ())
    assert merge().failed_rules == failed


def test_passes_that_any_rank_did_not_see_are_counted(save, merge):
    for rank, unseen in enumerate([0, 2, 0, 3]):
        save(rank, unseen_backward_calls=unseen)
    assert merge().unseen_backward_calls == 5


def test_a_nan_that_was_made_later_does_not_explain_an_earlier_one(save, merge):
    save(0, arrival(2))
    save(1, nan(6))
    assert blame(merge()) == [(9, 0, (0,), ()), (5, 1, (1,), ())]


def test_values_of_unknown_birth_explain_those_that_arrive_later(save, merge):
    save(0, bad_input(3))
    save(1, arrival(2))
    assert blame(merge()) == [(9, 1, (1,), (0,))]


def test_when_the_maker_left_no_trace_nobody_else_is_said_to_be_it(save, merge):
    for rank in (0, 1, 3):
        save(rank, arrival(4))
    (found,) = merge().findings
    assert any("the rank that made them is unknown" in note for note in found.notes)
    assert "no trace of rank 2" in render_text(merge())


def test_missing_and_damaged_ranks_are_named_and_withhold_the_all_clear(save, merge):
    paths = [save(rank) for rank in range(4)]
    assert is_all_clear(merge())
    paths[1].unlink()
    paths[2].write_bytes(paths[2].read_bytes()[:30])
    assert merge().missing_ranks == (1, 2)
    assert not is_all_clear(merge())
    assert "no trace of ranks 1-2" in render_text(merge())
    assert any("rank-2.gradtrace: it is truncated" in spot for spot in merge().blind_spots)


@pytest.mark.parametrize("earlier", [{"world_size": 8}, {"job": "yesterday"}])
def test_what_an_earlier_job_left_in_the_folder_is_not_merged(earlier, save, merge):
    save(1, finding(), started=1.0, **earlier)
    save(0, started=2.0)
    assert (merge().findings, merge().missing_ranks) == ((), (1, 2, 3))
    assert "1 trace from an earlier job" in render_text(merge())


def test_a_restarted_job_keeps_every_attempt_and_reports_the_first_failure(save, merge):
    environment = {"RANK": "0", "WORLD_SIZE": "4", "TORCHELASTIC_RESTART_COUNT": "2"}
    assert Process.from_environment(environment).attempt == 2
    save(0, started=1.0, status="running")
    save(0, finding(line=7), started=2.0, attempt=1, status="failed")
    save(0, finding(line=9), started=3.0, attempt=2, status="failed")
    save(0, started=4.0, attempt=3, world_size=1)
    assert [each.culprit.line for each in merge().findings] == [7]
    assert "attempt 1. Left out: attempt 0 (running), 2 (failed), 3 (finished)." in merge().blind_spots[0]
    save(0, started=5.0)
    assert merge().findings == () and "3 traces from an earlier job" in render_text(merge())


@pytest.mark.parametrize("is_old", [False, True])
def test_the_first_failure_is_the_job_s_error_and_a_lost_peer_is_no_finding(is_old, save, merge):
    lost = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:4741"
    found = replace(
        finding("autograd-error"), **{"notes": (lost,)} if is_old else {"unexplained_error": lost}
    )
    save(0, found, status="failed", error=lost, seconds=7.0)
    save(3, status="failed", error="OSError: later", seconds=9.0)
    save(1, status="failed", error="KeyError: 'label'", seconds=8.0)
    save(2, status="running")
    assert (merge().status, merge().error) == ("failed", "rank 1: KeyError: 'label'")
    assert merge().findings == ()
    assert "The run of rank 0 ended when" in render_text(merge())
    assert "The end of rank 2 was not saved" in render_text(merge())


@pytest.mark.parametrize(("rank", "world_size"), [(0, 10**15), (5, 2)])
def test_an_impossible_rank_is_refused(rank, world_size, save, merge):
    save(rank, world_size=world_size)
    with pytest.raises(TraceFileError, match="there is no rank"):
        merge()


def test_a_rank_may_not_appear_twice(save, merge):
    path = save(0)
    path.with_name("copy.gradtrace").write_bytes(path.read_bytes())
    with pytest.raises(TraceFileError, match="second trace of rank 0"):
        merge()


def test_a_last_slash_asks_for_a_folder_that_is_not_there_yet(tmp_path):
    assert folders.destination(f"{tmp_path}/new/", None) == tmp_path / "new" / "rank-0.gradtrace"
    assert folders.destination(f"{tmp_path}/new", None) == tmp_path / "new"


def test_long_lists_of_ranks_stay_short():
    assert name_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"
    assert name_ranks(range(0, 1024, 2)).endswith("22 and 500 more")
