"""Goes through the steps of two deep traces, to the first operation whose result differs."""

from dataclasses import dataclass, field

from gradviz.analysis import words
from gradviz.comparing import wording
from gradviz.comparing.names import Names
from gradviz.comparing.origins import Cause, Origin, Pairing
from gradviz.comparing.steps import Step, Steps
from gradviz.model.comparison import Difference
from gradviz.model.fingerprints import MAX_RESULTS, Fingerprints, Role
from gradviz.source import places

MAX_PRINTS = 6_000_000


@dataclass
class Parting:
    """`extent` says what was compared."""

    extent: str
    real: Difference | None = None
    rounding: Difference | None = None
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)


def search(a: Fingerprints, b: Fingerprints, names: tuple[Names, Names]) -> Parting | None:
    """None if the runs have no step in common, or their parameters could not be read."""
    ours, theirs = _steps(a, names[0], "A"), _steps(b, names[1], "B")
    common = sorted(ours.kept.keys() & theirs.kept.keys())
    if not common or not all(_is_readable(run[common[0]]) for run in (ours, theirs)):
        return None
    detailed = sum(ours.kept[step].is_detailed and theirs.kept[step].is_detailed for step in common)
    extent = [f"every operation of {words.counted(detailed, 'step')}"] if detailed else []
    if later := len(common) - detailed:
        extent.append(f"the inputs, loss, gradients and parameters of {words.counted(later, 'later step')}")
    if not detailed and not ours[common[0]].plan.is_training:
        extent = [f"the first {MAX_RESULTS:,} tensors"]
    walk, work = _Walk(Parting(", and ".join(extent))), 0
    for before, step in zip([None, *common], common, strict=False):
        if ours.kept[step].prints != theirs.kept[step].prints or before is None:
            pairing = Pairing(ours[step], theirs[step])
            if (work := work + len(pairing.a.prints) + len(pairing.b.prints)) > MAX_PRINTS:
                raise ValueError("the fingerprints are damaged: they unpack to more than any trace has")
            walk.take(pairing, before)
            if walk.found.real:
                break
    return walk.conclude()


def _is_readable(step: Step) -> bool:
    """Wrapped tensors, such as those that are spread over ranks, have no prints."""
    own = [step.value(at).print for at in step.plan.outcomes[Role.UPDATE].values()]
    return 2 * own.count(None) <= len(own)


def _steps(packed: Fingerprints, names: Names, run: str) -> Steps:
    try:
        return Steps(packed, names)
    except ValueError as error:
        raise ValueError(f"cannot compare run {run}: {error}") from None


def _is_carried(pairing: Pairing, origin: Origin, must_be_learned: bool = False) -> bool:
    if origin.cause is not Cause.OUTSIDE or origin.a is None:
        return False
    entry = pairing.a.plan.entries[origin.a]
    return entry.is_carried and (entry.is_learned or not must_be_learned)


class _Walk:
    def __init__(self, found: Parting) -> None:
        self.found = found
        self._aside: Difference | None = None
        self._rewrites: set[tuple[object, object]] = set()
        self._latest: Pairing | None = None
        self._harmless: list[str] = []

    def take(self, pairing: Pairing, before: int | None) -> None:
        self._latest, found = pairing, self.found
        if not any(pairing.outcome.values()) and pairing.a.plan.is_training:
            self._note_harmless(pairing, before)
            return
        has_drifted = found.rounding is not None
        for origin in pairing.origins():
            if has_drifted and _is_carried(pairing, origin, must_be_learned=True):
                continue
            if origin.is_real and not self._is_rewrite(pairing, origin):
                found.real = wording.describe(pairing, origin, True, before)
                return
            found.rounding = found.rounding or wording.describe(pairing, origin, False, before)
        if found.rounding is None and (first := pairing.unexplained()):
            told = wording.describe(pairing, first, first.is_real, before)
            found.real, found.rounding = (told, None) if first.is_real else (None, told)

    def _is_rewrite(self, pairing: Pairing, origin: Origin) -> bool:
        """Other operations may come to the same end. That shows only until rounding has grown."""
        ends = (pairing.a, origin.a), (pairing.b, origin.b)
        key = tuple(None if index is None else step.call(index) for step, index in ends)
        is_computed = origin.cause is not Cause.OUTSIDE and pairing.a.plan.is_training
        if pairing.has_extra and is_computed and max(pairing.outcome.values()) <= pairing.rounding:
            self._rewrites.add((key[0], key[1]))
        return key in self._rewrites

    def _note_harmless(self, pairing: Pairing, before: int | None) -> None:
        if self._aside is None and self.found.rounding is None:
            # What follows an update may fall into either step, so what is carried tells nothing here.
            aside = (each for each in pairing.origins(is_aside=True) if not _is_carried(pairing, each))
            origin = next((each for each in (*aside, pairing.idle_state()) if each and each.is_real), None)
            self._aside = wording.describe(pairing, origin, True, before) if origin else None
        for run, step in (("A", pairing.a), ("B", pairing.b)) if before is None else ():
            extra = [at for at in pairing.unpaired(step) if step.plan.entries[at].role is not Role.PARAMETER]
            shown = words.listed(
                f"{wording.operation(step, at)} on {places.describe(step.plan.place(at))}" for at in extra
            )
            if extra:
                further = "further runs of " if all(pairing.times(step, extra[0])) else ""
                self._harmless.append(f"only {run} has {further}{shown}, which changed nothing")

    def conclude(self) -> Parting:
        found, aside, latest = self.found, self._aside, self._latest
        found.notes += [] if found.real or found.rounding else self._harmless
        if aside and (found.real or found.rounding):
            where = places.describe(aside.place)
            found.notes.append(f"already in step {aside.step}, outside training, {aside.title} ({where})")
        elif aside:
            found.real = aside
            found.notes.append("no loss depends on that: losses, gradients and parameters stay equal")
        if found.rounding and not found.real and latest and latest.b.number > found.rounding.step:
            size = latest.outcome[Role.UPDATE]
            found.notes += (
                [f"by step {latest.b.number} the parameters differ {wording.apart(size)}"] if size else []
            )
            found.limits.append(
                "Once rounding has set two runs apart, only other data, constants, operations and random "
                "draws can be told from its growth."
            )
        return found
