"""Reads from the syntax what the user calls a value."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import ModuleType

from gradviz.model.records import Document, Site
from gradviz.source import packages, scopes
from gradviz.source.syntax import Function, Span, innermost, span_of, statements

MAX_NAME_LENGTH = 48
_PATH = re.compile(r"[\w.\[\]]+")
_STORING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "push"}
_NAMESPACES = {"torch", "F", "nn", "functional", "linalg", "special", "init", "fft", "utils", "autograd"}


def shorten(text: str) -> str:
    """A long path keeps its root and its end, since paths into one model begin alike."""
    if len(text) <= MAX_NAME_LENGTH:
        return text
    root, *rest = text.split(".")
    ends = (
        f"{root}.….{'.'.join(rest[skipped:])}" for skipped in range(1, len(rest)) if _PATH.fullmatch(text)
    )
    return next((end for end in ends if len(end) <= MAX_NAME_LENGTH), text[: MAX_NAME_LENGTH - 1] + "…")


def abbreviate(span: Span) -> str:
    """A node's text or, if that is long, the part of it that tells what it does."""
    text = span.text
    if len(text) <= MAX_NAME_LENGTH:
        return text
    if (function := span.part("func")) is not None:
        name = function.text if len(function.text) < MAX_NAME_LENGTH - 3 else "…." + last_word(function.text)
        return name + ("()" if text.endswith("()") else "(…)")
    if isinstance(span.node, ast.BinOp) and len(span.at(span.node.right).text) < MAX_NAME_LENGTH - 8:
        return ast.unparse(ast.BinOp(ast.Name("…"), span.node.op, span.node.right))
    return text[: text.index("= ") + 2] + "…" if isinstance(span.node, ast.stmt) and "= " in text else text


def last_word(name: str) -> str:
    """What `self.cache[0]` and `model.cache` have in common."""
    return re.sub(r"\[.*?\]", "", name).rsplit(".", 1)[-1]


def first_word(name: str) -> str:
    return re.split(r"[.\[]", name)[0]


def without_index(span: Span) -> Span:
    """`states` for `states[:, t]`. An item with a string key is a variable in its own right."""
    node = span.node
    while isinstance(node, ast.Subscript):
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            break
        node = node.value
    return span.at(node)


def targets(statement: Span) -> list[Span]:
    """Everything that a statement binds."""
    node = statement.node
    match node:
        case ast.Assign():
            pending = list(node.targets)
        case ast.AugAssign() | ast.AnnAssign() | ast.For() | ast.AsyncFor():
            pending = [node.target]
        case _:
            return []
    found = []
    while pending:
        target = pending.pop(0)
        if isinstance(target, ast.Tuple | ast.List):
            pending[:0] = target.elts
        elif isinstance(target, ast.Starred):
            pending.insert(0, target.value)
        elif not (isinstance(target, ast.Name) and target.id == "_"):
            found.append(statement.at(target))
    return found


def value_of(statement: ast.AST) -> ast.expr | None:
    """What a statement assigns, evaluates or loops over."""
    return getattr(statement, "value", None) or getattr(statement, "iter", None)


def assigned_to(span: Span) -> list[Span]:
    """The variables that receive the value of exactly this expression."""
    node = span.node
    while isinstance(parent := span.tree.parents[node], ast.IfExp) and node is not parent.test:
        node = parent
    if isinstance(node, ast.AugAssign):
        return [span.at(node.target)]
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return [span]
    if isinstance(parent, ast.Assign | ast.AnnAssign | ast.For) and node is value_of(parent):
        return targets(span.at(parent))
    if isinstance(parent, ast.Tuple) and isinstance(assign := span.tree.parents[parent], ast.Assign):
        left = assign.targets[0]
        if isinstance(left, ast.Tuple) and len(left.elts) == len(parent.elts) and node in parent.elts:
            return [span.at(left.elts[parent.elts.index(node)])]
    return []


def receivers(site: Site) -> list[Span]:
    """The variables that receive a call's result, looking up through `return` to the callers."""
    for frame in site.frames:
        span = span_of(frame)
        if span is None:
            break
        if found := assigned_to(span):
            return found
        if not isinstance(span.tree.parents[span.node], ast.Return | ast.Lambda):
            break
    return []


def operand(span: Span, position: int) -> Span | None:
    """The expression for a torch function's argument, counting a method's receiver as the first."""
    node = span.node
    found: list[ast.expr]
    match node:
        case ast.BinOp():
            found = [node.left, node.right]
        case ast.AugAssign():
            found = [node.target, node.value]
        case ast.UnaryOp():
            found = [node.operand]
        case ast.Compare():
            found = [node.left, *node.comparators]
        case ast.Subscript() | ast.Attribute():
            found = [node.value]
        case ast.Call(func=ast.Attribute(value=owner)) if not is_namespace(owner, span.document):
            found = [owner, *node.args]
        case ast.Call():
            found = node.args
        case _:
            return None
    return span.at(found[position]) if position < len(found) else None


def is_namespace(owner: ast.expr, document: Document) -> bool:
    """Whether a function is merely looked up on it."""
    if getattr(owner, "attr", None) in _NAMESPACES:
        return True
    if not isinstance(owner, ast.Name):
        return False
    return owner.id in ("self", "cls", *_NAMESPACES) or type(scopes.imported(owner, document)) is ModuleType


def argument(site: Site, position: int) -> Span | None:
    """The expression behind an argument of the torch function that ran at a site."""
    span = innermost(site)
    if span is None or not site.passes_through("Module._call_impl"):
        return span and operand(span, position) if packages.is_direct(site) else None
    call = span.node
    if isinstance(call, ast.Call) and position < len(call.args):
        is_loss = any(frame.code.co_filename.endswith("loss.py") for frame in site.library)
        if position == 0 or is_loss:  # a layer's other operands are its own weights
            return span.at(call.args[position])
    return None


def written(site: Site) -> Span | None:
    """The variable that an in-place call writes to."""
    span = innermost(site)
    if span is not None and isinstance(span.node, ast.Call):
        for keyword in span.node.keywords:
            if keyword.arg == "out":
                return span.at(keyword.value)
    target = argument(site, 0)
    return target and without_index(target)


def stored_in(statement: Span) -> list[Span]:
    """The variables and containers that a statement, or the body of a lambda, puts something into."""
    node = statement.node
    match node.value if isinstance(node, ast.Expr) else node:
        case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _STORING_METHODS:
            return [statement.at(container)]
    return targets(statement)


def is_fresh_start(statement: Span) -> bool:
    """Whether a statement sets a variable to something that no tensor with a graph went into."""
    node = statement.node
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    if any(isinstance(target.node, ast.Subscript) for target in targets(statement)[:1]):
        return False
    variables = [part.id for part in ast.walk(node.value or node) if isinstance(part, ast.Name)]
    return set(variables) <= {"torch", "deque", "list", "dict", "defaultdict", "collections"}


def stored_as(name: str, statement: Span) -> list[Span]:
    """What a statement stores into, of the variables that go by this name's last word."""
    return [target for target in stored_in(statement) if last_word(target.text) == last_word(name)]


def bindings(name: str, documents: Iterable[Document]) -> Iterator[Span]:
    """Statements that bind or fill a variable of this name, from the last of each document up."""
    for document in documents:
        yield from _bindings_by_word(document).get(last_word(name), ())


@lru_cache(maxsize=256)
def _bindings_by_word(document: Document) -> dict[str, list[Span]]:
    found: dict[str, list[Span]] = {}
    for statement in reversed(statements(document)):
        for word in {last_word(target.text) for target in stored_in(statement)}:
            found.setdefault(word, []).append(statement)
    return found


def definition(span: Span, callers: Iterable[Span] = ()) -> Span | None:
    """The statement that last bound the variable in `span`, following arguments up to the callers."""
    passed = None
    for caller in (*callers, None):
        variable, scope, line = without_index(span), span.scope, span.statement.node.lineno
        if not isinstance(variable.node, ast.Name | ast.Attribute):
            return passed
        for statement in bindings(variable.text, [span.document]):
            earlier = statement.node.lineno < line and statement.scope is scope
            if earlier and any(bound.text == variable.text for bound in targets(statement)):
                return statement
        given = passed_as(variable.text, scope, caller) if caller and isinstance(scope, Function) else None
        if given is None:
            break
        span = passed = given
    return next(bindings(variable.text, [span.document]), passed)


def passed_as(parameter: str, function: Function, call: Span) -> Span | None:
    """The expression that a call gives for one of the function's parameters."""
    if not isinstance(call.node, ast.Call):
        return None
    for keyword in call.node.keywords:
        if keyword.arg == parameter:
            return call.at(keyword.value)
    declared = [each.arg for each in function.args.args if each.arg not in ("self", "cls", "ctx")]
    given = dict(zip(declared, call.node.args, strict=False))
    return call.at(given[parameter]) if parameter in given else None
