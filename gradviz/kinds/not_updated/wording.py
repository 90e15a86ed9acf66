"""Words for each way in which learning is lost."""

from collections.abc import Iterator

from gradviz.analysis import naming, words
from gradviz.kinds.not_updated.causes import Gap, Usage
from gradviz.kinds.not_updated.idle import Idle, Lack
from gradviz.kinds.not_updated.models import Model


def of_gap(gap: Gap, paths: list[str], owner: str | None) -> tuple[str, str, str]:
    """The title, the label and the advice."""
    lost, optimizer = naming.parameters(paths), words.code(owner or "the optimizer")
    gets, it, is_ = ("gets", "it", "is") if len(paths) == 1 else ("get", "them", "are")
    learns = words.agreeing(paths, "it learns", "they learn")
    return {
        Gap.MISSING: (
            f"{lost} {gets} gradients but {is_} not in {optimizer}",
            f"made without {it}",
            f"make the optimizer after the model is complete, and include {it}",
        ),
        Gap.RECREATED: (
            f"{lost} {is_} made anew in every step, so what {learns} is thrown away",
            "new random weights each time",
            f"make {it} once, in `__init__`, before the optimizer",
        ),
        Gap.CLEARED: (
            f"the gradients of {lost} are cleared before {optimizer} can use them",
            "runs between backward and the step",
            "clear the gradients before backward, or after the step",
        ),
        Gap.NO_STEP: (
            f"{lost} {gets} gradients, but {optimizer} never takes a step",
            "the gradients are never applied",
            "call the optimizer's `step()` after backward",
        ),
        Gap.WRONG_STEP: (
            f"{lost} {gets} gradients, but the step that follows is not that of {optimizer}",
            "steps an optimizer whose gradients are already used",
            f"step the optimizer that holds {it}",
        ),
        Gap.ROUNDED: (
            f"the steps of {optimizer} are too small for the precision of {lost}, and round away",
            f"leaves {it} unchanged",
            "keep the parameters in float32, and compute in the narrow type with `torch.autocast`",
        ),
        Gap.NO_EFFECT: (
            f"the steps of {optimizer} leave {lost} unchanged",
            "changes nothing",
            "raise the learning rate, or keep the parameters in float32, "
            "where small updates are not rounded away",
        ),
        Gap.REBOUND: (
            f"this update makes a new tensor and leaves {lost} unchanged",
            "the result is not a leaf, so it gets no `.grad`",
            "update in place, with `-=` under `torch.no_grad()`",
        ),
    }[gap]


def of_models(used: Model, stepped: Model, lost: list[str], owner: str | None) -> tuple[str, str, str, str]:
    """The title, the label, the note and the advice."""
    optimizer, held = words.code(owner or "the optimizer"), words.code(stepped.path)
    return (
        f"{optimizer} holds {held}, but its loss is for {words.code(used.path)}",
        f"made from {held}",
        f"no optimizer applies the gradients of {naming.parameters(lost)}",
        "make the optimizer from the model that its loss is for",
    )


def rounding(usage: Usage) -> Iterator[str]:
    if (use := usage.rounded) and (precision := use.precision):
        name, size = words.code(use.leaf.name or "the parameter"), words.number(precision.size)
        yield f"{name} had gradients, and changed in none of {usage.unchanged} measured steps"
        yield (
            f"it is {precision.dtype}, whose numbers near {size} are {words.number(precision.gap)} apart, "
            f"and the learning rate is {words.number(use.rate or 0)}"
        )


def of_idle(idle: Idle) -> tuple[str, str]:
    """The end of the title, and the advice."""
    loss = naming.text_of(idle.loss) if idle.loss else "loss"
    return {
        Lack.NO_BACKWARD: (
            f", as backward never ran on {words.code(loss)}",
            f"call {words.code(loss + '.backward()')} before the step, with its brackets",
        ),
        Lack.FROZEN: (
            ", as all its parameters are frozen",
            "if they are meant to learn, call `requires_grad_(True)` on them before the forward pass",
        ),
        Lack.UNUSED: (
            ", as none of its parameters was used",
            "make the optimizer from the model that computes the loss",
        ),
        Lack.UNKNOWN: (
            "",
            "check that a loss is computed from its parameters, and sent backward before the step",
        ),
    }[idle.lack]
