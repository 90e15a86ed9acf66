"""Words for the rows of a dataset that some samples of a batch are."""

from collections.abc import Iterable, Sequence

from gradviz.analysis import words
from gradviz.model.experiments import Batch


def rows(batch: Batch | None, samples: Sequence[int]) -> str:
    """To follow the samples' own name. It is empty if the rows are not known."""
    if batch is None or batch.rows[0] is None or not samples:
        return ""
    found = f", {_listed(batch.rows[at] for at in samples)} of the loader's dataset"
    if batch.beneath:
        found += f" and {_listed(batch.beneath[at] for at in samples)} of the one that it is a subset of"
    return found if batch.is_stacked or len(batch.rows) == 1 else f"{found} if `collate_fn` keeps their order"


def _listed(numbers: Iterable[int | None]) -> str:
    shown = list(map(str, numbers))
    return f"{words.agreeing(shown, 'row', 'rows')} {words.listed(shown, 6)}"
