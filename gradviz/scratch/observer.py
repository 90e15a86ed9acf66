"""The trace that a scratch process keeps: findings, and which parameters learn."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gradviz.capture import scratch
from gradviz.model.facts import BackwardPass, Fact, Update
from gradviz.model.records import Leaf
from gradviz.session import Session
from gradviz.verify.results import Replay, without_evidence


@dataclass(slots=True)
class _Course:
    """`tensor` keeps a trained leaf alive past the function that made it."""

    start: float | None
    tensor: object = None
    has_gradient: bool = False


class Observer(Session):
    """`on_backward` is called between passes, where the run can be ended with nothing half done."""

    def __init__(self, ignore: tuple[str, ...], deep: bool, on_backward: Callable[[], None]) -> None:
        super().__init__(ignore=ignore, deep=deep)
        self._on_backward = on_backward
        self._courses: dict[Leaf, _Course] = {}
        self._updates = 0

    @property
    def steps(self) -> int:
        return self._tracer.counts.steps

    def replay(self) -> Replay:
        """Call it after `finish`."""
        trace = self.snapshot()
        named = self._parameters()
        courses = {name: self._courses[leaf] for name, leaf in named.items() if leaf in self._courses}
        return Replay(
            steps=trace.steps,
            operations=trace.operations,
            backward_calls=trace.backward_calls,
            updates=self._updates,
            optimizers=len({leaf.optimizer for leaf in self._courses if leaf.optimizer}),
            error=trace.error and trace.error.partition("\n")[0][:300],
            findings=tuple(map(without_evidence, trace.findings)),
            hidden=tuple(map(without_evidence, self.ignored)),
            loss_steps=trace.history.steps,
            losses=trace.history.loss,
            parameters=tuple(name for name, leaf in named.items() if name in courses or leaf.first_use),
            unused=tuple(name for name, leaf in named.items() if not (name in courses or leaf.first_use)),
            with_gradients=tuple(name for name, course in courses.items() if course.has_gradient),
            moved=tuple(name for name, course in courses.items() if _has_moved(course)),
        )

    def _observe(self, fact: Fact) -> None:
        super()._observe(fact)
        if isinstance(fact, BackwardPass) and not fact.nested:
            self._courses = {leaf: c for leaf, c in self._courses.items() if leaf.alive() is not None}
            for leaf, norm in fact.gradients.items():
                self._course(leaf).has_gradient |= 0 < norm < math.inf
            self._on_backward()
        elif isinstance(fact, Update):
            self._updates += 1
            for use in fact.leaves:
                course = self._course(use.leaf)
                course.tensor = use.leaf.alive()
                # With `.grad` assigned by hand, no backward pass has told of this leaf or its start.
                course.has_gradient |= use.by_hand and scratch.has_gradient(course.tensor)
                if use.by_hand and use.changed and fact.optimizer is not None:
                    course.start = None

    def _course(self, leaf: Leaf) -> _Course:
        if leaf not in self._courses:
            tensor = leaf.alive()
            self._courses[leaf] = _Course(scratch.fingerprint(tensor), tensor if leaf.is_parameter else None)
        return self._courses[leaf]

    def _parameters(self) -> dict[str, Leaf]:
        trained = [leaf for leaf, course in self._courses.items() if course.tensor is not None]
        known = [leaf for leaf in self._tracer.leaves if leaf.is_parameter and leaf.name]
        seen: Counter[str] = Counter()
        named = {}
        for leaf in sorted(dict.fromkeys(known + trained), key=lambda leaf: leaf.order):
            name = leaf.name or "unnamed parameter"
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = leaf
        return named


def _has_moved(course: _Course) -> bool:
    now = scratch.fingerprint(course.tensor)
    return now is not None and math.isfinite(now) and now != course.start
