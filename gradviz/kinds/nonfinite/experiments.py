"""What a deep trace adds to a finding: the dataset's rows, and the line inside compiled code."""

from collections.abc import Iterable

from msgspec.structs import replace

from gradviz.analysis import naming, words
from gradviz.kinds.base import distinct_names
from gradviz.model.experiments import BadSamples, BornEagerly
from gradviz.model.findings import Finding


def amended(finding: Finding, fact: BadSamples | BornEagerly) -> Finding:
    if isinstance(fact, BadSamples):
        return replace(finding, notes=(*finding.notes, _of_samples(fact)))
    call = fact.call
    what = naming.operation(call) if naming.in_library_module(call) else naming.quoted(call)
    return replace(
        finding,
        title=f"the derivative of {what} is not finite" if fact.is_backward else f"{what} made NaN",
        culprit=naming.shown(call),
        label="inside `torch.compile`",
        phase="backward" if fact.is_backward else "forward",
        names=distinct_names([naming.name_of(call), *finding.names]),
        notes=(
            f"found by running the compiled module eagerly, on a copy, with the data of step {fact.step}",
        ),
        help=("make the operand safe before this operation",),
        fixes=(),
    )


def _of_samples(fact: BadSamples) -> str:
    batch, samples = fact.batch, fact.samples
    found = f"{words.samples(samples)} of the batch"
    if batch.rows[0] is not None:
        found += f", {_rows(batch.rows[at] for at in samples)} of the loader's dataset"
        if batch.beneath:
            found += f" and {_rows(batch.beneath[at] for at in samples)} of the one that it is a subset of"
        if not batch.is_stacked:
            found += " if `collate_fn` keeps their order"
    if fact.is_in_data:
        return f"in step {fact.step}, the data is not finite in {found}"
    return f"it comes from {found}: played again with other samples there, this call stays finite"


def _rows(rows: Iterable[int | None]) -> str:
    shown = list(map(str, rows))
    return f"{words.agreeing(shown, 'row', 'rows')} {words.listed(shown, 6)}"
