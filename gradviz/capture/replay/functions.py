"""Records custom Functions, as the calls that their `forward` and `backward` made, and compiled code."""

from typing import Any
from weakref import ref

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradviz import operators
from gradviz.capture.compat import api, deep
from gradviz.capture.compat.chains import root_of
from gradviz.capture.measure import layout
from gradviz.capture.record import Sequel, Where, tensors_in
from gradviz.capture.replay import invocations
from gradviz.capture.replay.slots import Origins, Slots
from gradviz.capture.replay.tape import Applied, Backward, Compiled, Op, Slot, Tape
from gradviz.source.syntax import location

MAX_OBSERVED = 16
COMPILED = "CompiledFunction"
_NODE_KEY = "gradviz applied"


class Functions:
    """Those of one tape."""

    def __init__(self, tape: Tape, slots: Slots, origins: Origins) -> None:
        self._tape, self._slots, self._origins = tape, slots, origins
        self._observed: set[object] = set()

    def forward(
        self, kind: type, args: tuple[Any, ...], where: Where, has_grad: bool, ops: list[Op]
    ) -> tuple[Applied, Sequel]:
        """The sequel adds the call to `ops`."""
        slots = self._slots
        kept = tuple(slots.read(each) if isinstance(each, Tensor) else None for each in args)
        operator = operators.custom_function(kind.__name__)
        applied = Applied(invocations.record(kind, args, {}, slots))
        op = Op(None, operator, kept, {}, [*filter(None, kept)], *where, has_grad, applied=applied)

        def close(result: Any) -> None:
            for each in result if isinstance(result, tuple) else (result,):
                source = self._output(each, args, applied) if isinstance(each, Tensor) else None
                applied.outputs.append(source)
                op.results.append(source and slots.add(each, source))
                if source and isinstance(node := root_of(each), api.CustomNode):
                    node.metadata[_NODE_KEY] = ref(applied), op.site, ref(self._tape)
            applied.invocation = applied.invocation if applied.opaque else None
            ops.append(op)

        return applied, close

    def is_on_tape(self, node: Any) -> bool:
        """Notes a Function whose forward was not seen at all."""
        held, _, tape = node.metadata.get(_NODE_KEY, (lambda: None,) * 3)
        name = type(node).__name__.removesuffix("Backward")
        if held() is None and name not in (CheckpointFunction.__name__, COMPILED):
            self._tape.unseen_functions.add(name)
        return held() is not None and tape() is self._tape

    def backward(self, node: Any, gradients: tuple[Any, ...], during: Op | None) -> tuple[list[Op], Sequel]:
        """Of a node that is on the tape. The list is for the calls that it makes."""
        held, site, _ = node.metadata[_NODE_KEY]
        applied, slots = held(), self._slots
        run = Backward(
            id(during), [slots.add(each) if isinstance(each, Tensor) else None for each in gradients]
        )
        key = type(node), location(site)
        is_observed = key not in self._observed and len(self._observed) < MAX_OBSERVED
        given = self._copies(gradients) if is_observed else None
        self._observed.update([key] * is_observed)

        def close(result: Any) -> None:
            returned = result if isinstance(result, tuple | list) else (result,)
            run.returned = [slots.read(each) if isinstance(each, Tensor) else None for each in returned]
            run.observed = None if given is None else (given, self._copies(returned))
            applied.backwards.append(run)

        return run.ops, close

    def compiled(self, inputs: tuple[Any, ...]) -> Sequel | None:
        """A call with graph breaks comes here once for each graph."""
        if (found := deep.compiled_call()) is None:
            return None
        slots, calls = self._slots, self._tape.compiled
        new = invocations.record(*found, slots)
        if not calls or (calls[-1].invocation.target, calls[-1].invocation.reads) != (new.target, new.reads):
            calls.append(Compiled(new))
        call = calls[-1]
        call.inputs |= {slots.read(each): ref(each) for each in tensors_in(inputs)}
        return lambda result: call.results.extend(
            slots.read(each) for each in tensors_in([result]) if each.requires_grad
        )

    def _output(self, tensor: Tensor, args: tuple[Any, ...], applied: Applied) -> Slot:
        """`apply` makes a view of an operand that is returned as it is."""
        if slot := self._slots.known(tensor):
            return slot
        for each in tensors_in(args):
            if not any(map(layout.has_own_dispatch, (each, tensor))) and each.is_set_to(tensor):
                return self._slots.read(each)
        applied.opaque = applied.opaque or self._origins.of(tensor).site is None
        return self._slots.read(tensor)

    def _copies(self, items: Any) -> list[Tensor | None]:
        return [self._slots.copy(each) if isinstance(each, Tensor) else None for each in items]
