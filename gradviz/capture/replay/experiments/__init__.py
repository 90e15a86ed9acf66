"""The experiments. Each is given a tape whose replay agrees with the real step, and yields facts.

A sentence among them is a blind spot. One that fails leaves such a sentence, and the others go on.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial

from gradviz.capture.replay import apart
from gradviz.capture.replay.agreement import Agreement
from gradviz.capture.replay.experiments import (
    compiled,
    derivatives,
    functions,
    futures,
    mixing,
    rows,
    slopes,
    terms,
)
from gradviz.capture.replay.tape import Op, Tape
from gradviz.model.experiments import Experiment, Replayed
from gradviz.model.findings import Finding
from gradviz.source.syntax import location

MAX_LOSSES = 3
Outcome = tuple[list[Experiment], list[str]]
_Trial = Callable[[], Iterator[Experiment | str]]


def examine(tape: Tape, agreement: Agreement) -> Outcome:
    trials: list[tuple[str, _Trial]] = [("wrong gradients", partial(functions.test, tape))]
    for call in _losses(tape):
        trials += [
            ("wrong gradients", partial(derivatives.test, tape, call)),
            ("samples that mix", partial(mixing.test, tape, call)),
            ("leaks from the future", partial(futures.test, tape, call)),
        ]
        if agreement.gradients:
            trials.append(("wrong gradients", partial(slopes.test, tape, call)))
            trials.append(("the loss's terms", partial(terms.split, tape, call)))
    facts, blind_spots = _run(tape, trials)
    if not agreement.gradients and tape.completed():
        blind_spots.append(f"A replay of step {tape.step} gave its loss, but not its gradients.")
    return [*facts, Replayed(tape.step, agreement.is_exact)], blind_spots


def explain(tape: Tape, agreement: Agreement, alarm: Finding) -> Outcome:
    """Looks further into the NaN or Inf of a finding."""
    trials: list[tuple[str, _Trial]] = [
        ("NaN in compiled code", partial(compiled.search, tape, alarm)),
        ("the samples behind a NaN", partial(rows.search, tape, alarm)),
    ]
    return _run(tape, trials)


def _losses(tape: Tape) -> list[Op]:
    """One pass for each line, of those that begin at one finite number."""
    found: dict[Hashable, Op] = {}
    for op in tape.passes():
        loss = tape.witnesses.get(op.roots[0])
        if op.error is None and loss is not None and loss.numel() == 1 and bool(loss.isfinite()):
            found.setdefault(location(op.site, None), op)
    return list(found.values())[:MAX_LOSSES]


def _run(tape: Tape, trials: list[tuple[str, _Trial]]) -> Outcome:
    found: list[Experiment | str] = []
    for subject, trial in trials:
        apart.announce(f"looking for {subject} in")
        try:
            found.extend(trial())
        except Exception as error:
            found.append(f"The experiment for {subject} failed on step {tape.step}: {error!r:.200}.")
    return [each for each in found if not isinstance(each, str)], [e for e in found if isinstance(e, str)]
