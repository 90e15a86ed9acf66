"""The state of one backward pass while it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradviz.capture.nonfinite import Flow
from gradviz.capture.probes import Change
from gradviz.capture.record import Call, PassGraph
from gradviz.model.facts import BackwardPass, EarlierPass
from gradviz.model.records import Leaf
from gradviz.model.steps import Detail


@dataclass(slots=True, eq=False)
class Request:
    """The arguments of `backward` or `autograd.grad`. `given` are the gradients of the `outputs`."""

    accumulates: bool
    outputs: list[Tensor]
    targets: list[Tensor]
    given: list[Tensor]
    creates_graph: bool
    retains_graph: bool

    @classmethod
    def of(cls, call: Call, accumulates: bool) -> "Request":
        option = call.kwargs.get
        creates, retains = bool(option("create_graph")), option("retain_graph")
        return cls(
            accumulates,
            tensors_among(call.args[0]),
            tensors_among(option("inputs") if accumulates else call.args[1]),
            [
                each
                for name in ("gradient", "grad_tensors", "grad_outputs")
                for each in tensors_among(option(name))
            ],
            creates,
            creates if retains is None else bool(retains),
        )


@dataclass(slots=True, eq=False)
class Running:
    """It holds nodes and tensors, and so must not outlive the pass.

    `leaves` are those whose `.grad` it adds to. It `began` at this time, when the next node of its own
    thread had the `number`.
    """

    request: Request
    fact: BackwardPass
    graph: PassGraph
    flow: Flow
    leaves: dict[Leaf, Tensor]
    began: int
    number: int
    is_first: bool
    changes: list[Change] = field(default_factory=list)

    @property
    def memory(self) -> EarlierPass:
        fact, times = self.fact, {*self.graph.walk.times.values()}
        return EarlierPass(
            fact.site, fact.step, self.began, fact.retained, fact.accumulates, times, fact.turn
        )

    def fill_in_flow(self, succeeded: bool) -> None:
        """Notes which nodes ran, and the norms of what they passed on."""
        for node, described in self.graph.described.items():
            row = self.flow.watch.sent.get(node)
            described.ran = succeeded or row is not None
            if row is not None and self.fact.detail is Detail.NODES:
                described.outgoing = tuple(row)
                for child, norm in zip(described.children, row, strict=False):
                    if child is not None and norm is not None:
                        child.incoming = norm + (child.incoming or 0.0)


def tensors_among(given: Any) -> list[Tensor]:
    if given is None or isinstance(given, Tensor):
        return [] if given is None else [given]
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ()
    return [item for item in items if isinstance(item, Tensor)]
