"""Picks an ordinary step for the views to show when nothing is wrong."""

from msgspec.structs import replace

from gradviz.analysis import timelines
from gradviz.analysis.drawing import Drawing
from gradviz.model.facts import BackwardPass, Fact
from gradviz.model.findings import Timeline
from gradviz.model.graph import Graph
from gradviz.model.steps import Detail

MAX_PASSES = 3

_Passes = tuple[BackwardPass, ...]


class Overview:
    """Of the first steps, the one with the most nodes. It has one pass of each loss, as of a GAN's two."""

    facts = (BackwardPass,)

    def __init__(self) -> None:
        self._ordinary: _Passes = ()
        self._latest: _Passes = ()
        self._passes = 0
        self._drawn: tuple[_Passes, Graph, tuple[Timeline, ...]] | None = None

    def observe(self, fact: Fact) -> None:
        if self._passes >= MAX_PASSES or not isinstance(fact, BackwardPass) or not fact.nodes or fact.nested:
            return
        if fact.detail is Detail.NODES or fact.error is not None:
            self._passes += fact.accumulates
            others = [each for each in self._latest if each.step == fact.step and each.site is not fact.site]
            passes = (*others, fact) if fact.accumulates else (fact,)
            if _size(passes) >= _size(self._ordinary):
                self._ordinary = passes
            if fact.accumulates:
                self._latest = passes if self._passes < MAX_PASSES else ()

    def draw(self) -> tuple[Graph | None, tuple[Timeline, ...]]:
        """It is drawn only when someone looks."""
        passes, drawn = self._ordinary, self._drawn
        if not passes:
            return None, ()
        if drawn is None or drawn[0] is not passes:
            drawing = Drawing(_as_one(passes))
            drawn = self._drawn = passes, drawing.graph, timelines.of_passes(passes, drawing)
        return drawn[1:]


def _size(passes: _Passes) -> int:
    return sum(len(each.nodes) for each in passes)


def _as_one(passes: _Passes) -> BackwardPass:
    roots = tuple(root for each in reversed(passes) for root in each.roots)
    return replace(passes[-1], roots=roots, nodes=[node for each in reversed(passes) for node in each.nodes])
