"""Says which steps a deep trace replayed, and what each term of the loss gives each layer."""

import math
from collections.abc import Hashable, Iterator

from gradviz.analysis import naming, words
from gradviz.model.experiments import LossSplit, Replayed, Term
from gradviz.model.health import LossTerm, Remark
from gradviz.source.syntax import location

OPPOSED = -0.2
MAX_SHOWN = 3
MAX_LAYERS = 200


class Experiments:
    def __init__(self) -> None:
        self._replayed: dict[int, bool] = {}
        self._splits: dict[Hashable, LossSplit] = {}

    def observe(self, fact: LossSplit | Replayed) -> None:
        if isinstance(fact, Replayed):
            self._replayed[fact.step] = fact.is_exact
        elif all(math.isfinite(each) for term in fact.terms for each in (term.value, *term.norms.values())):
            self._splits[location(fact.backward)] = fact

    def terms(self) -> tuple[LossTerm, ...]:
        return tuple(_shown(term, split.step) for split in [*self._splits.values()] for term in split.terms)

    def remarks(self) -> Iterator[Remark]:
        for split in [*self._splits.values()]:
            terms = [_shown(term, split.step) for term in split.terms]
            yield from (Remark("term", _of_term(term)) for term in terms)
            for (one, other), cosine in split.cosines.items():
                if cosine < OPPOSED:
                    pair = f"{words.code(terms[one].name)} and {words.code(terms[other].name)}"
                    yield Remark("terms", f"{pair} pull against each other, with a cosine of {cosine:.2f}")
        if replayed := self._replayed.copy():
            steps = f"{words.agreeing([*replayed], 'step', 'steps')} {words.listed(map(str, replayed), 6)}"
            how = "bit for bit" if all(replayed.values()) else "up to rounding"
            yield Remark("replayed", f"{steps}, for experiments; the loss agrees {how}")


def _shown(term: Term, step: int) -> LossTerm:
    layers: dict[str, float] = {}
    for leaf, norm in term.norms.items():
        path = leaf.name or "unnamed"
        layer = path.rpartition(".")[0] or path
        layers[layer] = math.hypot(layers.get(layer, 0.0), norm)
    largest = dict(sorted(layers.items(), key=lambda pair: -pair[1])[:MAX_LAYERS])
    place = naming.place_of(term.call)
    return LossTerm(name=naming.text_of(term.call), place=place, step=step, value=term.value, layers=largest)


def _of_term(term: LossTerm) -> str:
    start = f"{words.code(term.name)} is {words.rounded(term.value)} in step {term.step}, and"
    given = [f"{words.rounded(norm)} to {words.code(layer)}" for layer, norm in term.layers.items()]
    if not given:
        return f"{start} gives no gradient"
    return f"{start} gives gradients of {words.listed(given, MAX_SHOWN, 'smaller ones')}"
