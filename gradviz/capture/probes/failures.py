"""Examines what is left after PyTorch has raised."""

from dataclasses import dataclass
from functools import partial
from operator import is_

import torch
from torch import Tensor

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api
from gradviz.capture.compat.chains import grad_fn
from gradviz.capture.compat.saved import saves, versions_in
from gradviz.capture.measure import layout
from gradviz.capture.names import Namer
from gradviz.capture.record import Node, Values, WriteLog, saved_by, tensor_of
from gradviz.model.facts import BackwardNode, FailedCall, Saved
from gradviz.model.records import Value

MAX_NAMED_NODES = 8


@dataclass(eq=False)
class Failures:
    _clock: Clock
    _values: Values
    _writes: WriteLog
    _namer: Namer

    def __post_init__(self) -> None:
        self._failed_call: tuple[int, FailedCall] | None = None

    def failed_node(self, nodes: dict[Node, BackwardNode], message: str) -> BackwardNode | None:
        """Fills in what the nodes still keep, and finds the one that could not run."""
        versions = versions_in(message)
        for node, described in nodes.items():
            if described.leaf is None and not described.ran:
                saved = saved_by(node, self._values.leaves, verify=True)
                described.ran = not described.freed and any(each.freed for each in saved)
                described.saved = described.saved if described.ran else saved
                for each in saved:
                    each.writes = () if each.expected is None else self._writes.to(each.storage)
        waiting = [described for described in nodes.values() if not described.ran and described.leaf is None]
        if versions is not None:
            broken = [node for node in waiting if any(each.expected is not None for each in node.saved)]
            exact = [node for node in broken if any((s.version, s.expected) == versions for s in node.saved)]
            failed = (
                next(iter(exact), None) or self._hidden_save(waiting, versions) or next(iter(broken), None)
            )
            for each in failed.saved if failed else ():
                if each.expected is not None:
                    self.identify(each)
        elif "second time" in message:
            failed = next((node for node in waiting if node.freed), None) or self._hidden_free(nodes)
        else:
            return None
        if failed is not None:
            for described in nodes.values():
                described.ran |= described.leaf is None and described.number > failed.number
        return failed

    def identify(self, saved: Saved) -> None:
        saved.writes = self._writes.to(saved.storage)
        saved.names = self._namer.names_of_storage(saved.storage)

    def name_old_tensors(self, nodes: dict[Node, BackwardNode]) -> None:
        """Names the variables that hold results of untraced code, for which there is no syntax to go by."""
        old = ((node, each.value) for node, each in nodes.items() if each.number < self._clock.start)
        unnamed = [(node, value) for node, value in old if value is not None and not value.names]
        for node, value in unnamed[:MAX_NAMED_NODES]:
            value.names = self._namer.names_of(partial(_is_made_by, node))

    def _hidden_save(self, waiting: list[BackwardNode], versions: tuple[int, int]) -> BackwardNode | None:
        """Looks at the operands of a call whose node is hidden.

        The same is all that can be done for any node, on a torch that does not show saved tensors.
        """
        for node in waiting:
            if (operators.hides_a_node(node.name) or not api.SHOWS_SAVED) and node.value is not None:
                for source in (node.value, *node.value.inputs):
                    tensor = tensor_of(source)
                    storage = 0 if tensor is None else api.storage_id(tensor)
                    storage = storage or self._writes.storage_of(source)
                    writes = self._writes.to(storage)
                    if writes and writes[-1].version == versions[0]:
                        node.saved = (Saved("self", False, source.shape, None, storage, *versions),)
                        return node
        return None

    def _hidden_free(self, nodes: dict[Node, BackwardNode]) -> BackwardNode | None:
        """Where saved tensors cannot be seen, the newest node of an earlier step that saves any."""
        if api.SHOWS_SAVED:
            return None
        old = (each for node, each in nodes.items() if each.number < self._clock.last_pass and saves(node))
        if (found := next(old, None)) is not None:
            found.freed = True
        return found

    def note_failed_call(self, call: Value, error: Exception, targets: list[tuple[Tensor, Value]]) -> None:
        """Keeps the evidence in case the error ends the trace, as libraries catch many."""
        self._failed_call = id(error), self._describe(call, error, targets)

    def take_failed_call(self, error: BaseException | None) -> FailedCall | None:
        kept, self._failed_call = self._failed_call, None
        return kept[1] if kept and error and kept[0] in (id(error), id(error.__cause__)) else None

    def _describe(self, call: Value, error: Exception, targets: list[tuple[Tensor, Value]]) -> FailedCall:
        """`targets` are the tensors that the call would have written."""
        self._namer.survey_if_affordable()
        failed = FailedCall(call=call, error=f"{type(error).__name__}: {error}")
        suspects = targets
        if not suspects:  # a forbidden view can also fail when it is next used
            held = [(tensor, source) for source in call.inputs if (tensor := tensor_of(source)) is not None]
            suspects = [(t, source) for t, source in held if api.view_kind(t) not in (None, "DEFAULT")]
        if not suspects:
            return failed
        tensor, failed.target = max(suspects, key=lambda suspect: suspect[0].requires_grad)
        base = api.base(tensor)
        owner = tensor if base is None else base
        failed.base = None if base is None else self._values.value_of(base, call.site)
        failed.is_leaf = torch.is_grad_enabled() and owner.requires_grad and owner.is_leaf
        failed.view_kind = api.view_kind(tensor)
        failed.overlapping = _overlaps_itself(tensor)
        failed.inference = tensor.is_inference() and not torch.is_inference_mode_enabled()
        failed.last_write = (
            next(reversed(self._writes.to(api.storage_id(tensor))), None) if not targets else None
        )
        failed.writes = bool(targets)
        for value, held_tensor in ((failed.target, tensor), (failed.base, base)):
            if value is not None:
                value.names = self._namer.names_of(partial(is_, held_tensor)) or value.names
        return failed


def _overlaps_itself(tensor: Tensor) -> bool:
    window = layout.window(tensor)
    return window is not None and any(
        n > 1 and not step for n, step in zip(window.shape, window.strides, strict=True)
    )


def _is_made_by(node: Node, tensor: Tensor) -> bool:
    return grad_fn(tensor) is node
