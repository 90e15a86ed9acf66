"""Real jobs of two processes, over gloo on loopback."""

import json
import socket
from pathlib import Path

import pytest

from tests.cli.commands import gradviz, python

PROGRAM = Path(__file__).with_name("data_parallel.py")
TRACED = ("-m", "gradviz", "run", "--save", "traces", PROGRAM)


def torchrun(*arguments, cwd):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = ("-m", "torch.distributed.run", *options)
    done = python(*launcher, *arguments, cwd=cwd, env={"GLOO_SOCKET_IFNAME": loopback})
    assert done.returncode == 0, done.stderr
    return sorted(done.stdout.splitlines())


def merged(folder):
    return json.loads(gradviz("report", "traces", "--format", "json", cwd=folder).stdout)


@pytest.mark.parametrize("parallelism", ["ddp", "by-hand", "fsdp", "in-forward"])
def test_a_nan_is_blamed_on_the_rank_that_made_it(parallelism, tmp_path):
    torchrun(*TRACED, parallelism, "1", cwd=tmp_path)
    assert sorted(path.name for path in (tmp_path / "traces").iterdir()) == [
        "rank-0.gradtrace",
        "rank-1.gradtrace",
    ]
    (finding,) = merged(tmp_path)["findings"]
    assert (finding["rank"], finding["ranks"], finding["received_by"], finding["step"]) == (1, [1], [0], 4)
    assert finding["culprit"]["source"].strip() == "features = batch.log()"


def test_replicas_that_drift_apart_are_blamed_on_the_bypass(tmp_path):
    said = torchrun(*TRACED, "bypass", "-1", cwd=tmp_path)
    (finding,) = merged(tmp_path)["findings"]
    place = finding["culprit"]
    assert (finding["kind"], finding["severity"], len(said)) == ("ranks-differ", "warning", 2)
    assert place["source"][place["column"] : place["end_column"]] == "net.module(features)"


def test_a_healthy_job_gets_the_same_bits_from_the_same_collective_calls(tmp_path):
    plain = torchrun(PROGRAM, "ddp", "-1", cwd=tmp_path)
    assert len(plain) == 2
    assert "after 0 " not in plain[0]
    assert torchrun(*TRACED, "ddp", "-1", cwd=tmp_path) == plain
    trace = merged(tmp_path)
    assert (trace["status"], trace["findings"], trace["steps"], trace["world_size"]) == ("finished", [], 7, 2)
