"""Runs a program as a script, traced or not, and reads the answers written into the cases."""

import contextlib
import functools
import importlib
import io
import json
import random
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import gradviz
from gradviz.kinds import KINDS
from gradviz.verify.edits import apply_edits

CASES = Path(__file__).parents[1] / "cases"
_MARK = re.compile(r"\s*# @(\w+)")


@dataclass
class Case:
    name: str
    code: str
    expect: dict
    marks: dict
    path: str = ""

    @property
    def options(self):
        """What a trace needs to see its fault."""
        kind = KINDS.get(self.expect["kind"])
        return {"deep": True} if kind and kind.needs_experiment else {}

    @classmethod
    def parse(cls, name, text):
        lines, expect, marks = text.splitlines(), {"kind": None}, {}
        if lines[0].startswith("# expect:"):
            expect, lines[0] = json.loads(lines[0].removeprefix("# expect:")), ""
        for number, line in enumerate(lines, 1):
            for role in _MARK.findall(line):
                marks.setdefault(role, set()).add(number)
        return cls(name, "".join(_MARK.sub("", line) + "\n" for line in lines), expect, marks)


def _read(path):
    return replace(Case.parse(path.stem, path.read_text()), path=path.relative_to(CASES).as_posix())


def cases(deep=False):
    """Those of the kinds that take an experiment to see, and their look-alikes; or else all the others."""
    folders = {"deliberate", *(kind for kind, rule in KINDS.items() if rule.needs_experiment)}
    paths = (path for path in sorted(CASES.rglob("*.py")) if path.stem not in _cured_by_torch())
    return [_read(path) for path in paths if (path.parent.name in folders) == deep]


@functools.cache
def _cured_by_torch():
    """From torch 2.14 on, `clamp` passes no gradient at its bounds, and so `acos` of a clamped 1 is safe."""
    cosine = torch.ones((), requires_grad=True)
    cosine.clamp(-1, 1).acos().backward()
    return {"gaze_angular_error"} if cosine.grad.isfinite() else set()


def declared(kind):
    """A kind's own test module, which lists its `EXAMPLES` and may list cases as `ADVICE_ONLY`."""
    return importlib.import_module(f"tests.kinds.rules.test_{kind.replace('-', '_')}")


def case(name):
    return _read(next(CASES.rglob(f"{name}.py")))


@dataclass
class Run:
    variables: dict
    error: BaseException | None
    trace: gradviz.Trace | None
    random_state: list

    @property
    def alarms(self):
        data = self.trace.to_dict()
        assert (data["fault"], data["failed_rules"]) == (None, [])
        assert not any("after a fault in gradviz" in spot for spot in data["blind_spots"])
        return [finding for finding in self.trace.findings if finding.severity != "note"]

    @property
    def outcome(self):
        """The error, the random state, and every number that the program left."""
        numbers = {}
        for name, value in self.variables.items():
            is_module = isinstance(value, torch.nn.Module)
            for index, tensor in enumerate([*value.parameters(), *value.buffers()] if is_module else [value]):
                if isinstance(tensor, torch.Tensor):
                    gradient = tensor.grad.to_dense() if tensor.is_leaf and tensor.grad is not None else None
                    numbers[name, index] = repr((tensor.tolist(), gradient is not None and gradient.tolist()))
        return repr(self.error), self.random_state, numbers


def run(code, folder, traced=True, **options):
    path = folder / "program.py"
    path.write_text(code)
    variables, error, trace = {"__name__": "__main__"}, None, None
    torch.manual_seed(0)
    random.seed(0)
    with (
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            with gradviz.trace(**options) if traced else contextlib.nullcontext() as trace:
                exec(compile(code, str(path), "exec"), variables)
        except Exception as raised:
            error = raised
    return Run(variables, error, trace, torch.get_rng_state().tolist())


def assert_diagnosed(expected, result):
    if expected.expect["kind"] is None:
        assert [finding.title for finding in result.alarms] == []
        return
    assert [finding.kind for finding in result.alarms] == [expected.expect["kind"]], str(result.trace)
    finding = result.alarms[0]
    assert finding.culprit.line in expected.marks["culprit"], str(result.trace)
    assert finding.phase == expected.expect.get("phase", finding.phase)
    words = set(re.findall(r"\w+", " ".join(finding.names)))
    assert {name.split(".")[-1] for name in expected.expect.get("names") or []} <= words
    for role, lines in expected.marks.items():
        assert role == "culprit" or lines & {place.line for place in finding.related if place.role == role}


def apply(fix, code):
    return apply_edits(code, fix.edits)


def findings_text(result, folder):
    """Without what differs between torch versions: its own line numbers, and its error at the end."""
    text = str(result.trace).replace(f"{folder}/", "").rpartition("\ngradviz:")[0]
    return re.sub(r"(torch/\S+\.py):\d+", r"\1", text)
