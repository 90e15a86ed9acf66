"""The text of an exported program, and a trial run of it."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gradviz import operators
from gradviz.capture.replay import apart
from gradviz.capture.replay.export import checks
from gradviz.capture.replay.export.calls import INDENT, Speller, literal
from gradviz.capture.replay.export.plans import Plan, gist
from gradviz.capture.replay.tape import Slot
from gradviz.model.findings import Finding
from gradviz.source import places

MARK = "Written by gradviz"
MAX_LITERALS = 120
WIDTH = 100


@dataclass
class Program:
    plan: Plan
    names: dict[Slot, str]
    alarm: Finding
    step: int
    data_file: str
    is_on_host: bool

    def __post_init__(self) -> None:
        plan = self.plan
        self._speller = speller = Speller(self.names, self.is_on_host)
        extra = {speller.fresh(name): each for name, each in plan.extra.items()}
        given = {speller.variable(slot): each for slot, each in plan.data.items()} | extra
        self._needs_grad = {
            speller.variable(s) for s in plan.data if s.requires_grad and checks.needs_graph(plan)
        }
        self._devices = {
            name: each.device for name, each in given.items() if not (each.is_cpu or self.is_on_host)
        }
        self._body, self.checked = checks.around(plan, speller, list(self._statements()), list(extra))
        self._is_precise = plan.trial is not None and plan.trial.axis is None
        self._given = list(given)
        # A copy, since `torch.save` would write all of the storage that a view lies in.
        self.data = {name: each.cpu().clone() for name, each in (given | speller.states).items()}

    @cached_property
    def size(self) -> int:
        return sum(each.numel() for each in self.data.values())

    @property
    def is_literal(self) -> bool:
        is_plain = all(
            e.layout is torch.strided and e.numel() and not e.is_complex() for e in self.data.values()
        )
        return self.size <= MAX_LITERALS and is_plain

    def text(self) -> str:
        where = (
            "is written out below" if self.is_literal else f"is in {self.data_file}, which must go with it"
        )
        about = (
            f"{self.alarm.kind}: {self.alarm.title}.",
            f"{MARK} from step {self.step}, for {places.describe(self.alarm.culprit)}.",
            f"It ran on torch {torch.__version__}. Data from that run {where}.",
        )
        head = [
            line
            for each in about
            for line in textwrap.wrap(each, WIDTH, initial_indent="# ", subsequent_indent="# ")
        ]
        load = f"data = torch.load(Path(__file__).with_name({self.data_file!r}), weights_only=True)"
        return "\n".join([*head, *self._code([] if self.is_literal else [load]), ""])

    def run(self) -> tuple[bool, Any]:
        """Whether it raises on the fault, and the tensor that it checks."""
        apart.tick()
        variables: dict[str, Any] = {"data": {name: each.clone() for name, each in self.data.items()}}
        try:
            # The text was put together just now, from the names of torch's functions and from plain values.
            exec(compile("\n".join(self._code([])), "<export>", "exec", optimize=0), variables)
        except Exception as error:
            raised, expected = f"{type(error).__name__}: {error}", self.plan.error or checks.FAILURE
            return gist(raised).startswith(gist(expected)), variables.get(self.checked)
        finally:
            variables.clear()
        return False, None

    def _code(self, load: list[str]) -> list[str]:
        body = [*load, *self._definitions(), "", *self._body]
        code = "\n".join(line for line in body if not line.lstrip().startswith("#"))
        imports = {
            r"\b(nan|inf)\b": "from math import inf, nan",
            r"\bPath\(": "from pathlib import Path",
            "": "import torch",
            r"\bF\.": "import torch.nn.functional as F",
        }
        return [*(line for used, line in imports.items() if re.search(used, code)), "", *body]

    def _definitions(self) -> Iterator[str]:
        for name in self._given:
            text = literal(self.data[name]) if self.is_literal else f'data["{name}"]'
            text += f".to({str(self._devices[name])!r})" if name in self._devices else ""
            is_narrow = self.data[name].is_floating_point() and self.data[name].dtype is not torch.float64
            text += ".double()" * (self._is_precise and is_narrow)
            text += ".requires_grad_()" * (name in self._needs_grad)
            if self.is_literal:
                yield from textwrap.wrap(
                    f"{name} = {text}",
                    WIDTH,
                    subsequent_indent=INDENT,
                    break_on_hyphens=False,
                    break_long_words=False,
                )
            else:
                yield f"{name} = {text}  # {list(self.data[name].shape)}"

    def _statements(self) -> Iterator[str]:
        """Each of the user's lines heads the calls that it made."""
        last = None
        for op in self.plan.ops:
            place = places.of_site(op.site)
            if (
                place.line is not None
                and op.operator is not operators.OUTSIDE
                and last != (last := (place.file, place.cell, place.line))
            ):
                yield f"# {places.describe(place)}: {' '.join(place.source.split())}"[:WIDTH]
            yield from self._speller.statement(op)
