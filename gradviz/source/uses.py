"""Follows a value forward through the syntax, to all that an edit of it would touch. It errs towards more."""

import ast
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import pairwise

from gradviz import operators
from gradviz.model.operators import Trait
from gradviz.model.records import Document
from gradviz.source import names, order, scopes
from gradviz.source.search import applies, called, calls_of, following, is_argument, parts, reads
from gradviz.source.syntax import Function, Span, statements

_Variable = ast.Name | ast.Attribute | ast.Subscript
_Collection = ast.List | ast.Tuple | ast.Set | ast.Dict | ast.Starred
_LAYOUT = ("shape", "dtype", "ndim", "device")


def reads_after(statement: Span, name: str) -> list[Span]:
    """The reads that may see what a variable holds once the statement has run. `x += 1` reads `x`."""
    found: list[Span] = []
    for inner in statement.enclosing:
        if inner != statement and isinstance(inner.node, ast.For | ast.While):
            _scan([inner], name, found)
        if _scan(following(inner), name, found):
            break
    else:
        found += _in_later_cells(statement, name)
    return list(dict.fromkeys([*found, *_in_other_functions(statement, name)]))


def _scan(block: Iterable[Span], name: str, found: list[Span]) -> bool:
    """Collects the reads up to a statement that binds the variable anew, and says if there was one."""
    for statement in block:
        node = statement.node
        if isinstance(node, Function | ast.ClassDef):
            continue
        inner = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
        inner += [each.body for field in ("handlers", "cases") for each in getattr(node, field, ())]
        own = (each for each in reads(statement, name) if each.statement == statement)
        found += [each for each in own if not scopes.is_hidden(each, statement.scope)]
        bound = [target for target in names.targets(statement) if target.text == name]
        if isinstance(node, ast.AugAssign):
            found += bound
        elif isinstance(node, ast.Return) or (bound and not isinstance(node, ast.For)):
            return True
        ended = [not bound and _scan(map(statement.at, each), name, found) for each in inner]
        if ended[0] and (isinstance(node, ast.With) or (isinstance(node, ast.If) and ended[1])):
            return True
    return False


def _documents(statement: Span) -> list[Document]:
    is_global = isinstance(statement.scope, ast.Module)
    return scopes.sharing_globals(statement.document) if is_global else [statement.document]


def _in_later_cells(statement: Span, name: str) -> list[Span]:
    found: list[Span] = []
    for document in _documents(statement):
        if (document.cell or 0) > (statement.document.cell or 0):
            _scan((each for top in statements(document)[:1] for each in top.block), name, found)
    return found


def _in_other_functions(statement: Span, name: str) -> Iterator[Span]:
    """Any method may read an attribute, and any function within a scope its variables."""
    scope = statement.scope
    for document in _documents(statement):
        within = (
            statement.owner if name.startswith("self.") else None if scope is statement.tree.root else scope
        )
        for function in statements(document, within):
            if isinstance(function.node, Function) and function.node is not scope:
                found = reads(function, name)
                yield from (
                    each for each in found if name.startswith("self.") or not scopes.is_hidden(each, scope)
                )


def sources_of(variable: Span) -> list[Span]:
    """The statements in its function whose value a variable may have here."""
    found = []
    for statement in names.bindings(variable.text, [variable.document]):
        if statement.scope is variable.scope and variable.text in (s.text for s in names.targets(statement)):
            is_item = isinstance(statement.node, ast.For) and statement.contains(variable)
            found += [statement] * (is_item or variable in reads_after(statement, variable.text))
    return found


def is_only_from(statement: Span, variable: Span) -> bool:
    return order.has_run(statement, variable) and sources_of(variable) == [statement]


def is_about_layout(span: Span) -> bool:
    """Whether only the shape, the type or the device of this tensor is asked for."""
    word = getattr(span.parent.node, "attr", "") or called(span.parent)
    return word in _LAYOUT or operators.operator(word).has(Trait.QUERY, Trait.SHAPE_ONLY)


def applied_to(span: Span) -> Span:
    """The expression that takes this one as an operand, a receiver or an argument."""
    outer = span.parent
    return outer.parent if outer.parent.part("func") == outer else outer


class Onward:
    """Follows values through variables, collections, arguments and `return`, and what they may go `through`.

    `stack` holds the calls that were running when the value was made, and so names a `forward`'s callers.
    No value is followed past the expressions in `until`.
    """

    def __init__(
        self,
        stack: Sequence[Span],
        nearby: Sequence[Document],
        through: Callable[[Span], bool],
        until: Container[Span | None] = (),
    ) -> None:
        self._callers = {inner.scope: called(caller) for inner, caller in pairwise(stack)}
        self._nearby, self._through, self._until = nearby, through, until

    def calls(self, *words: str | None) -> list[Span]:
        return [call for word in words if word for each in self._nearby for call in calls_of(word, each)]

    def all(self, starts: Iterable[Span]) -> list[Span]:
        found = list(starts)
        for span in found:
            found += [each for each in self.next(span) or () if each not in found]
        return found

    def ends(self, starts: Iterable[Span]) -> list[Span]:
        """The expressions that have the value when something else is done with it."""
        return [span for span in self.all(starts) if self.next(span) is None]

    def next(self, span: Span) -> list[Span] | None:
        outer, statement = applied_to(span), span.statement
        if outer in self._until:
            return None
        if isinstance(outer.node, ast.Expr):
            return []
        if isinstance(outer.node, ast.Return):
            return self.calls(span.function_name, self._callers.get(span.scope)) or None
        if stored := names.assigned_to(span) or self._stored(span):
            return [
                each for target in stored for each in reads_after(statement, names.without_index(target).text)
            ]
        if isinstance(outer.node, _Collection | ast.ListComp | ast.GeneratorExp) or self._through(outer):
            return [outer]
        return self._parameters(span, outer)

    def is_added(self, span: Span) -> bool:
        """Whether it goes into a collection or a running total."""
        return bool(self._stored(span)) and span.parent not in self._until

    def _stored(self, span: Span) -> list[Span]:
        outer = span.parent
        is_stored = isinstance(outer.node, ast.AugAssign) or span in outer.arguments
        return names.stored_in(outer) if is_stored else []

    def _parameters(self, span: Span, call: Span) -> list[Span] | None:
        for function in (each for document in self._nearby for each in statements(document)):
            if isinstance(node := function.node, Function) and node.name == called(call):
                given = [each.arg for each in node.args.args if names.passed_as(each.arg, node, call) == span]
                return [each for name in given for each in reads(function, name)] if given else None
        return None


def other_readers(variable: Span, callers: Sequence[Span], is_rebound: bool) -> Iterator[Span]:
    """The later reads that see a write to this tensor, and would not see a new tensor made in its place.

    If the variable `is_rebound` to the new one, its own reads are not among them.
    """
    variable = _viewed(variable)
    if not isinstance(variable.node, _Variable):
        return
    statement, name = variable.statement, variable.text
    is_rebound |= name in (each.text for each in names.targets(statement))
    sharing = _sharing(variable)
    for each in sharing:
        if each != variable or not is_rebound:
            beside = (read for read in reads(statement, each.text) if _is_right_of(read, variable))
            later = [*beside, *reads_after(statement, each.text)]
            yield from (read for read in later if read != variable and not is_about_layout(read))
        is_kept = not any(order.has_run(source, each) for source in sources_of(each) if _rebinds(source))
        if callers and is_argument(each) and is_kept and isinstance(scope := each.scope, Function):
            given = names.passed_as(each.text, scope, callers[0])
            yield from other_readers(given, callers[1:], False) if given else ()


def _is_right_of(one: Span, other: Span) -> bool:
    """Whether it is read after the call that the other is given to, in the same statement."""
    return (
        one.statement == other.statement
        and not applied_to(other).contains(one)
        and (
            applied_to(one).contains(other)
            or (one.node.lineno, one.node.col_offset) > (other.node.lineno, other.node.col_offset)
        )
    )


def _rebinds(statement: Span) -> bool:
    return not isinstance(statement.node, ast.AugAssign)


def _sharing(variable: Span) -> list[Span]:
    """The variable, and the variables and collections of its function that may hold the same memory."""
    found = {variable.text: variable}
    pending = [variable]
    for known in pending:
        shared: list[Span] = []
        for source in filter(_rebinds, sources_of(known)):
            value = source.part("value") or source.part("iter")
            is_paired = value is not None and (isinstance(value.node, ast.Tuple) or called(value) in _PAIRING)
            given = [_viewed(each) for each in (_items(value) if is_paired else [value]) if each]
            shared += [each for each in given if isinstance(each.node, _Variable) and _may_give(each, known)]
            shared += names.targets(source) if len(getattr(source.node, "targets", ())) > 1 else []
        for statement in statements(known.document, known.scope):
            kept = [each for each in reads(statement, known.text) if each.statement == statement]
            holders = [holder for each in kept for holder in _holders(each)]
            if holders and statement.scope is known.scope and _is_held_until(statement, known, variable):
                shared += holders
        for each in shared:
            if found.setdefault(each.text, each) is each and each is not variable:
                pending += [each] * (each not in pending)
    return list(found.values())


_PAIRING = ("zip", "enumerate", "reversed")


def _items(value: Span | None) -> list[Span]:
    return [each for each in parts(value) if each.parent == value] if value else []


def _may_give(item: Span, variable: Span) -> bool:
    """In `a, b = c, d`, only `c` goes into `a`."""
    receivers = names.assigned_to(item)
    return called(item.parent) != item.text and (
        not receivers or variable.text in (each.text for each in receivers)
    )


def _is_held_until(statement: Span, known: Span, written: Span) -> bool:
    """Whether what a statement took from a variable may still be in it at the write."""
    rebound = known.text in (each.text for each in names.targets(statement))
    later = reads_after(statement, known.text)
    return not rebound and (known in later or (known != written and not order.is_ahead(statement, written)))


def _holders(read: Span) -> list[Span]:
    """The variables and collections that are given this tensor itself, or a view of it."""
    while not (stored := names.assigned_to(read)):
        outer = applied_to(read)
        if read in outer.arguments and (stored := names.stored_in(outer)):
            break
        if not isinstance(outer.node, _Collection) and _view_of(outer) != read:
            return []
        read = outer
    return [names.without_index(each) for each in stored]


def _view_of(span: Span) -> Span | None:
    word = getattr(span.node, "attr", "")
    is_view = isinstance(span.node, ast.Subscript) or operators.operator(word).has(Trait.TENSOR_ATTRIBUTE)
    return names.operand(span, 0) if is_view or applies(span, Trait.VIEW) else None


def _viewed(span: Span) -> Span:
    while (base := _view_of(span)) is not None:
        span = base
    return span
