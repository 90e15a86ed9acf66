"""Reads what a graph has kept for its backward pass, to tell where in it the values stop being finite."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from gradviz.capture.compat import api, saved
from gradviz.capture.compat.chains import root_of
from gradviz.capture.light.matching import Match
from gradviz.capture.measure import elements, layout, numbers
from gradviz.capture.record import Node, Walk, tensor_of
from gradviz.model.operators import Trait
from gradviz.model.records import BadElements, Value

Edge = tuple[Node, int]
"""One of a node's outputs."""

MAX_TERMS = 2**24
"""No sum is taken to have more terms than this."""
_SUMS = (Trait.LAYER, Trait.MATRIX_PRODUCT, Trait.TOTAL, Trait.MEAN)
_ADDS = (Trait.ADDITION, Trait.SUBTRACTION)
_MAY_HEAL = (Trait.SELECTS, Trait.FILL, Trait.CLAMP, Trait.PICKS_ROWS, Trait.GATHERS)


class Sign(NamedTuple):
    """A non-finite result of `node`, or else operand. With no `tensor`, the node divides by 0.

    It `may_be_healed` if each way from it to the root has a call that can leave elements out.
    """

    node: Node
    tensor: Tensor | None
    is_result: bool
    may_be_healed: bool


class Evidence:
    """It holds nodes and tensors, and so must not outlive the pass. `held` are the program's own tensors."""

    def __init__(self, walk: Walk, found: Match, held: Iterable[Tensor]) -> None:
        self._walk, self._match = walk, found
        self._results: dict[Edge, Tensor | None] = {(node, 0): leaf for node, leaf in walk.leaves.items()}
        self._results |= {(root_of(tensor), tensor.output_nr): tensor for tensor in held}
        self._data: dict[Node, list[Tensor]] = {}
        self._peaks: dict[int, tuple[Tensor, float | None]] = {}
        self._parts: dict[Value | None, list[Node]] = {}
        for node in walk.in_running_order():
            self._read(node)
            self._parts.setdefault(found.call_of(node), []).append(node)

    def first_sign(self, root: Edge) -> Sign | None:
        """What lies behind a finite result has been healed, as a mask is by a softmax."""
        signs, pending, seen = list[Sign](), deque([(root, False)]), set[Edge]()
        while pending:
            edge, may_be_healed = pending.popleft()
            if edge in seen or self._size(edge) is not None:
                continue
            seen.add(edge)
            node, call, result = edge[0], self._match.call_of(edge[0]), self._result(edge)
            if self._is_bad(result) or (result is None and self._least_divisor(node) == 0):
                signs.append(Sign(node, result, True, may_be_healed))
            elif call is not None and call.op.has(*_MAY_HEAL):
                may_be_healed = True
            given = [*self._data.get(node, ()), *(self._walk.leaves.get(each) for each, _ in _edges(node))]
            signs += [Sign(node, each, False, may_be_healed) for each in given if self._is_bad(each)]
            below = [(each, may_be_healed) for each in _edges(node) if each[0] in self._walk.times]
            (pending.extend if may_be_healed else pending.extendleft)(below)
        return min(signs, key=lambda sign: (self._walk.times[sign.node], sign.is_result), default=None)

    def suspects(self, last: Node, bad: BadElements | None) -> tuple[list[Node], bool]:
        """The nodes that may have made this one's result non-finite, and whether their operands were finite.

        Between two tensors that were kept, a call is cleared if its operands were too small to overflow.
        If all are, something wrote to the result unseen.
        """
        region, seen = [last], {last}
        for node in region:
            unread = {child for child, nr in _edges(node) if self._size((child, nr)) is None} - seen
            region += unread & self._walk.times.keys()
            seen |= unread
        region.sort(key=self._walk.times.__getitem__)
        is_whole = bad is not None and bad.nan + bad.inf == bad.size
        bounds: dict[Node, float] = {}
        suspects, are_finite = list[Node](), True
        for node in region:
            call, sizes = self._match.call_of(node), self._sizes(node, bounds)
            is_hidden = call is None or self._has_hidden_operand(call, is_whole)
            bounds[node] = math.inf if call is None or is_hidden else self._bound(node, call, sizes)
            may_create = call is None or is_hidden or (call.op.creates_nonfinite and not self._shrinks(node))
            if bounds[node] == math.inf and may_create:
                is_later_part = bool(suspects) and self._match.call_of(suspects[0]) is call
                are_finite &= not is_hidden and (is_later_part or math.inf not in sizes)
                suspects.append(node)
        return suspects, are_finite and bool(suspects)

    def operands(self, node: Node) -> list[Tensor | None]:
        """The tensors that a node was given, in order, as far as they can be had."""
        data, edges = self._data.get(node, []), node.next_functions
        kept = iter(data if len(data) == sum(child is None for child, _ in edges) else ())
        return [next(kept, None) if edge[0] is None else self._result(edge) for edge in edges]

    def data_of(self, call: Value) -> list[Tensor]:
        """What the call's nodes have kept that has no graph, and is no frozen parameter."""
        return [
            each
            for node in self._parts.get(call, ())
            for each in self._data.get(node, ())
            if not _is_frozen(each)
        ]

    def _read(self, node: Node) -> None:
        for slot, tensor in saved.saved_tensors(node):
            if not isinstance(tensor, Tensor) or tensor.dtype not in layout.INEXACT:
                continue
            if saved.is_result(slot):
                self._results[node, 0] = tensor
            elif (maker := root_of(tensor)) is not None:
                self._results[maker, tensor.output_nr] = tensor
            elif not tensor.requires_grad and saved.is_operand(slot):
                self._data.setdefault(node, []).append(tensor)

    def _result(self, edge: Edge) -> Tensor | None:
        if edge not in self._results:
            self._results[edge] = _computed_again(edge[0])
        return self._results[edge]

    def _size(self, edge: Edge) -> float | None:
        """The greatest magnitude in a result that is known to be finite."""
        peak = self._peak(self._result(edge))
        return None if numbers.is_bad(peak) else peak

    def _sizes(self, node: Node, bounds: dict[Node, float]) -> list[float]:
        sizes = [
            bounds.get(edge[0]) if self._size(edge) is None else self._size(edge) for edge in _edges(node)
        ]
        sizes += map(self._peak, self._data.get(node, ()))
        return [math.inf if size is None else size for size in sizes]

    def _peak(self, tensor: Tensor | None) -> float | None:
        if tensor is None:
            return None
        if id(tensor) not in self._peaks:
            self._peaks[id(tensor)] = tensor, numbers.read(numbers.lazy_peak(tensor))
        return self._peaks[id(tensor)][1]

    def _is_bad(self, tensor: Tensor | None) -> bool:
        return numbers.is_bad(self._peak(tensor))

    def _has_hidden_operand(self, call: Value, is_whole: bool) -> bool:
        """One that has no graph and was not kept. A number that is added would spoil every element."""
        if call.op.fills or (is_whole and len(call.inputs) == 1 and call.op.has(*_ADDS)):
            return True
        given = call.inputs[:1] if call.op.has(Trait.KEEPS_STATISTICS) else call.inputs
        data = [tensor_of(each) for each in given if not each.requires_grad and each.dtype in layout.INEXACT]
        return sum(not _is_frozen(each) or self._is_bad(each) for each in data) > len(self.data_of(call))

    def _bound(self, node: Node, call: Value, sizes: list[float]) -> float:
        """No element of the node's result is larger. Infinite if it may not be finite."""
        has, bound = call.op.has, math.inf
        if not call.op.creates_nonfinite or has(*_ADDS, Trait.NEGATION, Trait.CAST):
            bound = 4 * sum(sizes) + 1
        elif has(Trait.MULTIPLICATION, *_SUMS):
            terms = MAX_TERMS if has(*_SUMS) and node is self._parts[call][0] else 1
            bound = terms * math.prod(max(size, 1.0) for size in sizes)
        elif least := self._least_divisor(node):
            bound = max(sizes) / least
        dtype = call.dtype
        limit = torch.finfo(dtype).max if isinstance(dtype, torch.dtype) and dtype in layout.INEXACT else 0
        return bound if bound < limit else math.inf

    def _shrinks(self, node: Node) -> bool:
        """Whether it divides by finite numbers of at least 1, as when a loss is shared among batches."""
        return (self._least_divisor(node) or 0) >= 1 and not self._is_bad(saved.divisor_of(node))

    def _least_divisor(self, node: Node) -> float | None:
        divisor = saved.divisor_of(node)
        return None if divisor is None else elements.sample("", None, divisor.detach().abs(), None).low


_computed_again = numbers.if_readable(saved.computed_again)


def _edges(node: Node) -> Iterator[Edge]:
    return (edge for edge in node.next_functions if edge[0] is not None)


def _is_frozen(tensor: Tensor | None) -> bool:
    return tensor is not None and Parameter in (type(tensor), type(api.base(tensor)))
