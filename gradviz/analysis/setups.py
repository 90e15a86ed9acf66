"""Gathers the run's setup, under the user's names."""

from collections import Counter

from gradviz.model.facts import Fact
from gradviz.model.records import Leaf, ModuleRecord
from gradviz.model.setup import Described, OptimizerSetup, Part, Settings, Setup
from gradviz.model.training import Scheduler
from gradviz.source import places


class SetupKeeper:
    facts = (Described, Scheduler)

    def __init__(self) -> None:
        self._all = Described({}, {}, {}, {})
        self._made: tuple[object, Setup] | None = None

    def observe(self, fact: Fact) -> None:
        old = self._all  # replaced and never changed, since another thread may be reading it
        if isinstance(fact, Described):
            self._all = Described(
                old.versions | fact.versions,
                fact.run | old.run,
                old.parts | fact.parts,
                old.optimizers | fact.optimizers,
            )
        elif isinstance(fact, Scheduler) and fact.optimizer in old.optimizers:
            added = {f"scheduler's {name}": str(item) for name, item in fact.settings.items()}
            settings, site = old.optimizers[fact.optimizer]
            added = settings | {"scheduler": fact.kind} | added
            self.observe(Described({}, {}, {}, {fact.optimizer: (added, site)}))

    def setup(self) -> Setup | None:
        known = self._all
        if not known.versions:
            return None
        key = known, [each.name for each in (*known.parts, *known.optimizers)]
        if self._made is None or self._made[0] != key:
            optimizers = tuple(
                OptimizerSetup(name=record.name or record.kind, settings=settings, place=places.of_site(site))
                for record, (settings, site) in known.optimizers.items()
            )
            parts = _parts(known.parts)
            self._made = (
                key,
                Setup(versions=known.versions, run=known.run, parts=parts, optimizers=optimizers),
            )
        return self._made[1]


def _parts(described: dict[ModuleRecord | Leaf, tuple[Settings, float | None]]) -> tuple[Part, ...]:
    alike: dict[tuple[tuple[str, str], ...], dict[str, float | None]] = {}
    seen: Counter[str] = Counter()
    for record, (settings, norm) in described.items():
        name = record.name or settings["type"]
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name} #{seen[name]}"
        alike.setdefault(tuple(settings.items()), {})[unique] = norm and float(f"{norm:.7g}")
    return tuple(
        Part(settings=dict(settings), names=tuple(norms), norms=tuple(norms.values()))
        for settings, norms in alike.items()
    )
