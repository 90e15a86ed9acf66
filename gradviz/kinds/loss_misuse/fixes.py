"""Fixes that give a loss the input it expects."""

import ast
import math
from collections.abc import Callable, Iterable
from functools import partial

from gradviz import operators
from gradviz.analysis import naming
from gradviz.analysis.rewrites.arguments import set_axis
from gradviz.analysis.rewrites.locate import call_at, definitions, layer_constructions, operand
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.loss_misuse.causes import Flaw, Misuse
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.operators import table
from gradviz.source import edits, uses
from gradviz.source.edits import Patch
from gradviz.source.search import applies, called, keyword, prefix, receiver
from gradviz.source.syntax import Span

_RIGHT_LOSS = (
    "The loss then measures what it is meant to, and its values are not comparable with those before."
)


def for_misuse(misuse: Misuse, loss: Value) -> tuple[Fix, ...]:
    prepared, axis = misuse.prepared, misuse.axis
    prepare, other_axis = partial(_prepare_input, loss), partial(_class_axis, loss, prepared, axis)
    take_log = partial(prepare, ".clamp(min=1e-12).log()", "Take the logarithm")
    unsquash = partial(_unsquashed, loss, prepared)
    undo = partial(_undo_squashing, loss, prepared)
    same_shape = partial(_same_shape, loss, *misuse.also)
    attempts: dict[Flaw, list[Callable[[], Fix]]] = {
        Flaw.SCORES_FOR_LOGS: [partial(prepare, f".log_softmax(dim={axis})", "Normalise the scores")],
        Flaw.CLASSES_LAST: [partial(prepare, ".movedim(-1, 1)", "Put the classes on axis 1")],
        Flaw.PROBABILITIES_FOR_LOGS: [partial(_log_softmax, loss, prepared), take_log],
        Flaw.PROBABILITIES_FOR_SCORES: [partial(_plain_binary_loss, loss, prepared), unsquash, undo],
        Flaw.LOGS_OVER_OTHER_AXIS: [other_axis],
        Flaw.SCORES_OVER_OTHER_AXIS: [other_axis],
        Flaw.SWAPPED: [partial(_swap, loss)],
        Flaw.BATCH_AS_CLASSES: [partial(_binary_loss, loss)],
        Flaw.BROADCAST: [partial(same_shape, *misuse.evaluated), same_shape],
        Flaw.LOG_TARGET: [partial(_log_target, loss, True)],
        Flaw.PLAIN_TARGET: [partial(_log_target, loss, False)],
    }
    return offers(*attempts.get(misuse.flaw, []), most=1)


def _prepare_input(loss: Value, method: str, title: str) -> Fix:
    patch = Patch()
    patch.append(operand(loss, 0), method)
    return changing(patch, title, _RIGHT_LOSS)


def _renamed(value: Value, forms: dict[str, str], unless: Iterable[str] = ()) -> Patch:
    """Calls another form of an operator, `unless` it is given one of the keywords that this form lacks."""
    patch = Patch()
    for call in definitions(value):
        require(not any(keyword(call, name) for name in unless))
        patch.rename(call, need(forms.get(called(call))))
    return patch


def _is_only_for(loss: Value, prepared: Value) -> bool:
    """Whether all else that the code does with the probabilities goes by their order alone."""
    stack, taker = naming.spans_of(prepared.site), call_at(loss.site)
    nearby = naming.documents_near(loss.site, (span.document for span in stack))
    onward = uses.Onward(stack, nearby, _rearranges)
    starts = onward.calls(called(stack[0])) if naming.in_library_module(prepared) else stack[:1]
    for end in onward.ends(starts):
        user = uses.applied_to(end)
        is_ranked = applies(user, Trait.GIVES_INDICES) and not applies(user, Trait.DRAWS)
        if not (is_ranked or uses.is_about_layout(end) or (called(user) and called(user) == called(taker))):
            return False
    return True


def _rearranges(span: Span) -> bool:
    word = getattr(span.node, "attr", "") or called(span)
    traits = Trait.VIEW, Trait.COPY, Trait.CAST, Trait.SHARES_WITH_NUMPY
    return isinstance(span.node, ast.Subscript) or operators.operator(word).has(*traits)


def _undo_squashing(loss: Value, prepared: Value | None) -> Fix:
    """The logarithms of a softmax are its scores, but for a shift that the loss removes."""
    if need(prepared).op.has(Trait.SIGMOID):
        require(loss.op.has(Trait.BINARY_LOSS))
        return _prepare_input(loss, ".logit(1e-7)", "Give the loss the scores back")
    require(loss.op.has(Trait.CROSS_ENTROPY))
    return _prepare_input(loss, ".clamp(min=1e-12).log()", "Give the loss the logarithms")


def _log_softmax(loss: Value, prepared: Value | None) -> Fix:
    require(_is_only_for(loss, need(prepared)))
    patch = _renamed(need(prepared), table.LOG_FORMS)
    effect = (
        "The loss is then right; other users of this result now get log-probabilities, with the same argmax."
    )
    return changing(patch, "Use `log_softmax`", effect)


def _class_axis(loss: Value, prepared: Value | None, axis: int) -> Fix:
    maker, given, patch = need(prepared), loss.inputs[0], Patch()
    require(maker.op.has(Trait.LOG_SOFTMAX))
    classes = given.shape[axis]
    candidates = [index for index, size in enumerate(maker.shape) if size == classes]
    require(maker is given or len(candidates) == 1)
    set_axis(maker, axis if maker is given else candidates[0], patch)
    return changing(patch, "Normalise over the classes", _RIGHT_LOSS)


def _plain_binary_loss(loss: Value, prepared: Value | None) -> Fix:
    require(need(prepared).op.has(Trait.SIGMOID))
    patch = _renamed(loss, table.PROBABILITY_FORMS, unless=["pos_weight"])
    return changing(patch, "Use the loss that takes probabilities", _RIGHT_LOSS)


def _unsquashed(loss: Value, prepared: Value | None) -> Fix:
    maker, patch = need(prepared), Patch()
    require(_is_only_for(loss, maker))
    if naming.in_library_module(maker):
        calls = layer_constructions(maker)
        require(len(calls) == 1 and receiver(calls[0]))
        patch.replace(calls[0], prefix(calls[0]) + "Identity()")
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
    patch = _renamed(loss, table.BINARY_FORMS, unless=["weight", "label_smoothing", "ignore_index"])
    return changing(patch, "Use the binary loss", _RIGHT_LOSS)


def _same_shape(*calls: Value) -> Fix:
    patch, squeezed = Patch(), {}
    for call in calls:
        require(len(call.inputs) == 2)
        position = min(
            (0, 1), key=lambda index: (-len(call.inputs[index].shape), math.prod(call.inputs[index].shape))
        )
        longer, other = tuple(call.inputs[position].shape), tuple(call.inputs[1 - position].shape)
        shorter = other[1:] if len(other) == len(longer) else other  # it was made square further up
        extra = [axis for axis in range(len(longer)) if longer[:axis] + longer[axis + 1 :] == shorter]
        require(extra and longer[extra[-1]] == 1 and (call is not calls[0] or shorter == other))
        squeezed[operand(call, position)] = extra[-1]
    for span, axis in squeezed.items():
        patch.append(span, f".squeeze({axis})")
    effect = "Each prediction is compared with its own target only."
    return changing(patch, "Give both the same shape", effect)


def _log_target(loss: Value, logged: bool) -> Fix:
    patch = Patch()
    for call in definitions(loss):
        patch.set_keyword(call, "log_target", str(logged))
    return changing(patch, f"Pass `log_target={logged}`", _RIGHT_LOSS)
