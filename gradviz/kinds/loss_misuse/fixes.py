"""Fixes that give a loss the input it expects."""

from collections.abc import Callable
from functools import partial

from gradviz.analysis import naming
from gradviz.analysis.rewrites.arguments import set_axis
from gradviz.analysis.rewrites.locate import call_at, definitions, layer_constructions, operand
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import edits
from gradviz.source.edits import Patch
from gradviz.source.search import called, keyword

_RIGHT_LOSS = (
    "The loss then measures what it is meant to, and its values are not comparable with those before."
)


def for_misuse(tag: str, loss: Value, prepared: Value | None, axis: int) -> tuple[Fix, ...]:
    """`axis` is where the classes are."""
    attempts: dict[str, list[Callable[[], Fix]]] = {
        "raw-scores": [partial(_prepare_input, loss, f".log_softmax(dim={axis})", "Normalise the scores")],
        "class-axis": [partial(_prepare_input, loss, ".movedim(-1, 1)", "Put the classes on axis 1")],
        "probabilities": [
            partial(_log_softmax, prepared),
            partial(_prepare_input, loss, ".clamp(min=1e-12).log()", "Take the logarithm"),
        ],
        "axis": [partial(_class_axis, loss, prepared, axis)],
        "logits": [partial(_plain_binary_loss, loss, prepared), partial(_unsquashed, prepared)],
        "swapped": [partial(_swap, loss)],
        "batch-as-classes": [partial(_binary_loss, loss)],
        "broadcast": [partial(_same_shape, loss)],
        "log-target": [partial(_log_target, loss, True)],
        "plain-target": [partial(_log_target, loss, False)],
    }
    return offers(*attempts.get(tag, []), most=1)


def _prepare_input(loss: Value, method: str, title: str) -> Fix:
    patch = Patch()
    patch.append(operand(loss, 0), method)
    return changing(patch, title, _RIGHT_LOSS)


def _log_softmax(prepared: Value | None) -> Fix:
    patch = Patch()
    for call in definitions(need(prepared)):
        patch.rename(call, need({"softmax": "log_softmax", "Softmax": "LogSoftmax"}.get(called(call))))
    effect = (
        "The loss is then right; other users of this result now get log-probabilities, with the same argmax."
    )
    return changing(patch, "Use `log_softmax`", effect)


def _class_axis(loss: Value, prepared: Value | None, axis: int) -> Fix:
    maker, given, patch = need(prepared), loss.inputs[0], Patch()
    require(maker.op.family == "log_softmax")
    classes = given.shape[axis]
    candidates = [index for index, size in enumerate(maker.shape) if size == classes]
    require(maker is given or len(candidates) == 1)
    set_axis(maker, axis if maker is given else candidates[0], patch)
    return changing(patch, "Normalise over the classes", _RIGHT_LOSS)


def _plain_binary_loss(loss: Value, prepared: Value | None) -> Fix:
    require(need(prepared).op.family == "sigmoid")
    patch = Patch()
    plain = {"binary_cross_entropy_with_logits": "binary_cross_entropy", "BCEWithLogitsLoss": "BCELoss"}
    for call in definitions(loss):
        require(not keyword(call, "pos_weight"))
        patch.rename(call, need(plain.get(called(call))))
    return changing(patch, "Use the loss that takes probabilities", _RIGHT_LOSS)


def _unsquashed(prepared: Value | None) -> Fix:
    maker, patch = need(prepared), Patch()
    if naming.in_library_module(maker):
        calls = layer_constructions(maker)
        require(len(calls) == 1 and "." in calls[0].text)
        patch.replace(calls[0], calls[0].text.partition("(")[0].rpartition(".")[0] + ".Identity()")
    else:
        patch.unwrap(call_at(maker.site), operand(maker, 0))
    effect = "The loss is then right; other users of this result now get raw scores, in the same order."
    return changing(patch, f"Drop the `{maker.op.name}`", effect)


def _swap(loss: Value) -> Fix:
    first, second, patch = operand(loss, 0), operand(loss, 1), Patch()
    patch.replace(first, edits.source(second))
    patch.replace(second, edits.source(first))
    return changing(patch, "Swap the arguments", _RIGHT_LOSS)


def _binary_loss(loss: Value) -> Fix:
    binary = {"cross_entropy": "binary_cross_entropy_with_logits", "CrossEntropyLoss": "BCEWithLogitsLoss"}
    patch = Patch()
    for call in definitions(loss):
        require(not any(keyword(call, name) for name in ("weight", "label_smoothing", "ignore_index")))
        patch.rename(call, need(binary.get(called(call))))
    return changing(patch, "Use the binary loss", _RIGHT_LOSS)


def _same_shape(loss: Value) -> Fix:
    first, second = loss.inputs[:2]
    position, longer, shorter = (
        (0, first, second) if len(first.shape) > len(second.shape) else (1, second, first)
    )
    extra = [
        axis
        for axis in range(len(longer.shape))
        if (*longer.shape[:axis], *longer.shape[axis + 1 :]) == tuple(shorter.shape)
    ]
    require(extra and longer.shape[extra[-1]] == 1)
    patch = Patch()
    patch.append(operand(loss, position), f".squeeze({extra[-1]})")
    return changing(
        patch, "Give both the same shape", "Each prediction is compared with its own target only."
    )


def _log_target(loss: Value, logged: bool) -> Fix:
    patch = Patch()
    for call in definitions(loss):
        patch.set_keyword(call, "log_target", str(logged))
    return changing(patch, f"Pass `log_target={logged}`", _RIGHT_LOSS)
