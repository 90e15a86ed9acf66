"""What a cell leaves changed for its own next run, such as a counter, going by its syntax."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gradviz import operators
from gradviz.model.operators import Trait
from gradviz.source.names import first_word
from gradviz.source.syntax import Function

Definition = Function | ast.ClassDef
_SAME_TWICE = (Trait.CONSTANT, Trait.FILL, Trait.OVERWRITES, Trait.SETS_REQUIRES_GRAD, Trait.BOUNDED)
_ORDERING = ast.Lt | ast.LtE | ast.Gt | ast.GtE


@dataclass
class Carried:
    """Global variables that are `rebound`, `written` in place from their old contents, or `counted`:
    filled, with a loop that goes by their length. `shifted` are written in place if they are arrays.
    """

    rebound: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    shifted: set[str] = field(default_factory=set)
    counted: set[str] = field(default_factory=set)


def by_cell(statements: Iterable[ast.stmt], reached: Mapping[str, Definition]) -> Carried:
    """`reached` are the functions and classes that it may call."""
    own = [node for top in statements if not isinstance(top, Definition) for node in ast.walk(top)]
    found = _of_nodes(own)
    for definition in reached.values():
        nodes = list(ast.walk(definition))
        inner = _of_nodes(nodes)
        shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        local = ({node.arg for node in nodes if isinstance(node, ast.arg)} | inner.rebound) - shared
        found.rebound |= inner.rebound & shared
        found.written |= inner.written - local
        found.counted |= inner.counted - local
        for parameter, given in _passed_to(definition, own):
            found.written |= {given} if parameter in inner.written else set()
            found.shifted |= {given} if parameter in inner.shifted else set()
    return found


def keeps_count(definition: Definition) -> bool:
    """Whether its methods change an attribute that they also hold against a limit."""
    methods = [each for each in definition.body if isinstance(each, Function) and each.name != "__init__"]
    nodes = [node for method in methods for node in ast.walk(method)]
    stored = {ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    compared = (
        node for node in nodes if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERING)
    )
    tested = {ast.unparse(part) for test in (*compared, *_loop_heads(nodes)) for part in ast.walk(test)}
    return any(name.startswith("self.") for name in stored & tested)


def _of_nodes(nodes: list[ast.AST]) -> Carried:
    found = Carried()
    for node in nodes:
        match node:
            case ast.AugAssign(ast.Name(name)):
                found.rebound.add(name)
                found.shifted.add(name)
            case ast.AugAssign(target):
                found.written.add(_root(target))
            case ast.Assign(targets, value) if not _only_converts(targets[0], value):
                read = set(map(_root, ast.walk(value)))
                for each in (part for target in targets for part in ast.walk(target)):
                    if isinstance(getattr(each, "ctx", None), ast.Store):
                        is_name = isinstance(each, ast.Name)
                        found.rebound |= {_root(each)} if is_name else set()
                        found.written |= {_root(each)} & read if not is_name else set()
            case ast.Call(ast.Attribute(owner, word)) if (op := operators.operator(word)).in_place:
                found.written |= set() if op.has(*_SAME_TWICE) else {_root(owner)}
    filled = {
        _root(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr == "append"
    }
    for part in (part for head in _loop_heads(nodes) for part in ast.walk(head)):
        if isinstance(part, ast.Call) and ast.unparse(part.func) == "len":
            found.counted |= filled.intersection(map(_root, part.args))
    return found


def _only_converts(target: ast.expr, value: ast.expr) -> bool:
    """Such as `x = x.to(device)`, which does nothing the second time."""
    match target, value:
        case ast.Tuple(targets), ast.Tuple(values):
            return all(map(_only_converts, targets, values))
        case _, ast.Call(ast.Attribute(owner, word)):
            return operators.operator(word).has(Trait.CAST) and _only_converts(target, owner)
    return ast.unparse(target) == ast.unparse(value)


def _loop_heads(nodes: list[ast.AST]) -> list[ast.expr]:
    return [node.test for node in nodes if isinstance(node, ast.While)] + [
        node.iter for node in nodes if isinstance(node, ast.For) and "range(" in ast.unparse(node.iter)
    ]


def _passed_to(definition: Definition, nodes: list[ast.AST]) -> Iterator[tuple[str | None, str]]:
    """Each of a function's parameters, with the variable that a call among these nodes gives for it."""
    declared = [each.arg for each in definition.args.args] if isinstance(definition, Function) else []
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == definition.name:
            yield from zip(declared, map(_root, node.args), strict=False)
            yield from ((each.arg, _root(each.value)) for each in node.keywords)


def _root(node: ast.AST) -> str:
    return first_word(ast.unparse(node)) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) else ""
