"""Examines what is left after PyTorch has raised."""

from functools import partial
from operator import is_

import torch
from torch import Tensor

from gradviz.capture import measure, private
from gradviz.capture.chains import grad_fn
from gradviz.capture.ledger import Ledger, tensor_of
from gradviz.capture.naming import Namer
from gradviz.capture.nodes import Node, saved_by
from gradviz.capture.writes import Target, WriteLog
from gradviz.model.facts import BackwardNode, FailedCall, Saved
from gradviz.model.records import Value

MAX_NAMED_NODES = 8


class Autopsy:
    def __init__(self, ledger: Ledger, namer: Namer, writes: WriteLog) -> None:
        self._ledger = ledger
        self._namer = namer
        self._writes = writes

    def failed_node(self, nodes: dict[Node, BackwardNode], message: str) -> BackwardNode | None:
        """Fills in what the nodes still keep, and finds the one that could not run."""
        versions = private.versions_in(message)
        for node, described in nodes.items():
            if described.leaf is None and not described.ran:
                saved = saved_by(node, self._ledger, verify=True)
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
        old = ((node, each.value) for node, each in nodes.items() if each.number < self._ledger.start_clock)
        unnamed = [(node, value) for node, value in old if value is not None and not value.names]
        for node, value in unnamed[:MAX_NAMED_NODES]:
            value.names = self._namer.names_of(partial(_is_made_by, node))

    def _hidden_save(self, waiting: list[BackwardNode], versions: tuple[int, int]) -> BackwardNode | None:
        """An in-place call on a view hides its node in a CopySlices, so look at the call's operands.

        The same is all that can be done for any node, on a torch that does not show saved tensors.
        """
        for node in waiting:
            if (node.name == "CopySlices" or not private.SHOWS_SAVED) and node.value is not None:
                for source in (node.value, *node.value.inputs):
                    tensor = tensor_of(source)
                    storage = 0 if tensor is None else private.storage_id(tensor)
                    storage = storage or self._writes.storage_of(source)
                    writes = self._writes.to(storage)
                    if writes and writes[-1].version == versions[0]:
                        node.saved = (Saved("self", False, source.shape, None, storage, *versions),)
                        return node
        return None

    def _hidden_free(self, nodes: dict[Node, BackwardNode]) -> BackwardNode | None:
        """Where saved tensors cannot be seen, the newest node of an earlier step that saves any."""
        if private.SHOWS_SAVED:
            return None
        old = (
            each
            for node, each in nodes.items()
            if each.number < self._ledger.boundary and private.saves(node)
        )
        if (found := next(old, None)) is not None:
            found.freed = True
        return found

    def refusal(self, call: Value, error: BaseException, targets: list[Target]) -> FailedCall:
        self._namer.survey()
        refusal = FailedCall(call=call, error=f"{type(error).__name__}: {error}")
        suspects = [(target.tensor, target.value) for target in targets]
        if not suspects:  # a forbidden view can also fail when it is next used
            held = [(tensor, source) for source in call.inputs if (tensor := tensor_of(source)) is not None]
            suspects = [(t, source) for t, source in held if private.view_kind(t) not in (None, "DEFAULT")]
        if not suspects:
            return refusal
        tensor, refusal.target = max(suspects, key=lambda suspect: suspect[0].requires_grad)
        base = private.base(tensor)
        owner = tensor if base is None else base
        refusal.base = None if base is None else self._ledger.value_of(base, call.site)
        refusal.is_leaf = torch.is_grad_enabled() and owner.requires_grad and owner.is_leaf
        refusal.view_kind = private.view_kind(tensor)
        refusal.overlapping = _overlaps_itself(tensor)
        refusal.inference = tensor.is_inference() and not torch.is_inference_mode_enabled()
        refusal.last_write = (
            next(reversed(self._writes.to(private.storage_id(tensor))), None) if not targets else None
        )
        refusal.writes = bool(targets)
        for value, held_tensor in ((refusal.target, tensor), (refusal.base, base)):
            if value is not None:
                value.names = self._namer.names_of(partial(is_, held_tensor)) or value.names
        return refusal


def _overlaps_itself(tensor: Tensor) -> bool:
    window = measure.window(tensor)
    return window is not None and any(
        n > 1 and not step for n, step in zip(window.shape, window.strides, strict=True)
    )


def _is_made_by(node: Node, tensor: Tensor) -> bool:
    return grad_fn(tensor) is node
