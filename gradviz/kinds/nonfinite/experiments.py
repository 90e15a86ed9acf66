"""What a deep trace adds to a finding: the dataset's rows, and the line inside compiled code."""

from msgspec.structs import replace

from gradviz.analysis import datasets, naming, words
from gradviz.kinds.base import distinct_names
from gradviz.model.experiments import BadSamples, BornEagerly
from gradviz.model.findings import Finding


def amended(finding: Finding, fact: BadSamples | BornEagerly) -> Finding:
    if isinstance(fact, BadSamples):
        return replace(finding, notes=(*finding.notes, _of_samples(fact)))
    call = fact.call
    what = naming.operation(call) if naming.in_library_module(call) else naming.quoted(call)
    made = "NaN" if fact.is_nan else "Inf"
    return replace(
        finding,
        title=f"the derivative of {what} is not finite" if fact.is_backward else f"{what} made {made}",
        culprit=naming.shown(call),
        label="inside `torch.compile`",
        phase="backward" if fact.is_backward else "forward",
        names=distinct_names([naming.name_of(call), *finding.names]),
        notes=(f"found by running the compiled code eagerly, on copies, with the data of step {fact.step}",),
        help=("make the operand safe before this operation",),
        fixes=(),
    )


def _of_samples(fact: BadSamples) -> str:
    is_alone = len(fact.batch.rows) == 1
    found = "the batch's only sample" if is_alone else f"{words.samples(fact.samples)} of the batch"
    found += datasets.rows(fact.batch, fact.samples)
    if fact.is_in_data:
        return f"in step {fact.step}, the data is not finite in {found}"
    if is_alone:
        return f"this call computes on {found}"
    return f"it comes from {found}: played again with other samples there, this call stays finite"
