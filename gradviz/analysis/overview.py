"""Picks an ordinary step for the views to show when nothing is wrong."""

from gradviz.analysis import timelines
from gradviz.analysis.drawing import Drawing
from gradviz.model.facts import BackwardPass, Fact
from gradviz.model.findings import Timeline
from gradviz.model.graph import Graph
from gradviz.model.steps import Detail

MAX_PASSES = 3


class Overview:
    facts = (BackwardPass,)

    def __init__(self) -> None:
        self._ordinary: BackwardPass | None = None
        self._passes = 0
        self._drawn: tuple[BackwardPass, Graph, tuple[Timeline, ...]] | None = None

    def observe(self, fact: Fact) -> None:
        if self._passes >= MAX_PASSES or not isinstance(fact, BackwardPass) or not fact.nodes or fact.nested:
            return
        if fact.detail is Detail.NODES or fact.error is not None:
            self._passes += fact.accumulates
            if self._ordinary is None or len(fact.nodes) >= len(self._ordinary.nodes):
                self._ordinary = fact

    def draw(self) -> tuple[Graph | None, tuple[Timeline, ...]]:
        """It is drawn only when someone looks."""
        backward, drawn = self._ordinary, self._drawn
        if backward is None:
            return None, ()
        if drawn is None or drawn[0] is not backward:
            drawing = Drawing(backward)
            drawn = self._drawn = backward, drawing.graph, timelines.of_pass(backward, drawing)
        return drawn[1:]
