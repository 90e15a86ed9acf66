"""Keeps count of the non-finite losses that a program reads, and then keeps from backward."""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from gradviz.model.records import Leaf, Site, Taint, Value

MAX_SITES = 256
MAX_SCALARS = 16
RARE = 4
"""A loop that has got over a bad batch before may end on fewer than this many by chance."""


class Spell(Struct, frozen=True):
    """Losses in a row with no backward since the time `after`. The program read the first at `site`."""

    taint: Taint
    site: Site
    step: int
    after: int
    latest: Value | None = None
    losses: int = 1


class Withheld:
    def __init__(self) -> None:
        self._loss_sites: set[Site] = set()
        self._spell: Spell | None = None
        self._has_recovered = False

    def note_trained(self, roots: Iterable[Value]) -> None:
        if len(self._loss_sites) < MAX_SITES:
            self._loss_sites.update(each.site for each in scalars_behind(roots) if each.requires_grad)

    def loss_behind(self, read: Value, is_test: bool) -> Value | None:
        """One from a line whose results have gone backward. Before any has, one that the program tests."""
        with_graphs = (each for each in scalars_behind([read]) if each.requires_grad)
        if self._loss_sites:
            return next((each for each in with_graphs if each.site in self._loss_sites), None)
        return next(with_graphs, None) if is_test else None

    def note(self, new: Spell) -> Spell | None:
        """Returns the spell that it belongs to, if it adds a loss. One may be read in several places."""
        old = self._spell
        if old is None or old.after != new.after:
            self._has_recovered, self._spell = old is not None, new
        elif new.site is old.site and new.latest is not old.latest:
            self._spell = replace(old, latest=new.latest, losses=old.losses + 1)
        return None if self._spell is old else self._spell

    def pass_by(self, reached: Collection[Leaf], last_pass: int, now: int) -> None:
        """A pass that reaches only leaves newer than the bad loss is from a constant put in its place."""
        spell = self._spell
        if spell is None or spell.after != last_pass or spell.latest is None or not reached:
            return
        if min(leaf.order for leaf in reached) > spell.latest.serial:
            self._spell = replace(spell, after=now)

    def unbroken(self, last_pass: int) -> Spell | None:
        """The spell in which training has ended, if it has."""
        spell = self._spell
        if spell is None or spell.after != last_pass or (self._has_recovered and spell.losses < RARE):
            return None
        return spell


def scalars_behind(values: Iterable[Value]) -> Iterator[Value]:
    pending = [*values]
    for value in pending:
        if all(size == 1 for size in value.shape) and value.leaf is None:
            yield value
            pending += value.inputs if len(pending) < MAX_SCALARS else ()
