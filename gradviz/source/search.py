"""Searches the syntax for calls, their parts, and the uses of a variable."""

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache

from gradviz import operators
from gradviz.model.operators import Trait
from gradviz.model.records import Document
from gradviz.source import names
from gradviz.source.edits import atom
from gradviz.source.syntax import Span, parse


def called(span: Span) -> str:
    """The last word of the function that a call names, or "" for anything else."""
    function = span.node.func if isinstance(span.node, ast.Call) else None
    while isinstance(function, ast.Subscript):
        function = function.value
    return _word(function)


def applies(span: Span, *traits: Trait) -> bool:
    """Whether a call names an operator with any of these traits."""
    return operators.operator(called(span)).has(*traits)


def _word(node: ast.AST | None) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def receiver(call: Span) -> str:
    """What a method is called on."""
    function = call.node.func if isinstance(call.node, ast.Call) else None
    return atom(call.at(function.value)) if isinstance(function, ast.Attribute) else ""


def prefix(call: Span) -> str:
    """What comes before the last word of the function that a call names, such as "nn."."""
    return owner + "." if (owner := receiver(call)) else ""


def numbers_in(call: Span) -> list[Span]:
    """The positional arguments that are written out, such as an axis."""
    return [each for each in call.arguments if isinstance(each.node, ast.Constant | ast.UnaryOp)]


def is_bare(call: Span) -> bool:
    """Whether this calls a method with no arguments."""
    return (
        isinstance(call.node, ast.Call)
        and bool(receiver(call))
        and not (call.node.args or call.node.keywords)
    )


def keyword(call: Span, name: str) -> Span | None:
    keywords = call.node.keywords if isinstance(call.node, ast.Call) else []
    return next((call.at(each.value) for each in keywords if each.arg == name), None)


def parts(span: Span) -> Iterator[Span]:
    """The expressions within a node, outer ones first."""
    return (span.at(node) for node in ast.walk(span.node) if isinstance(node, ast.expr))


def words_in(span: Span) -> set[str]:
    """The names of the variables, attributes and keywords in a node, but not in the statements under it."""
    nodes: list[ast.AST] = [span.node]
    for node in nodes:
        nodes += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)]
    return {word for node in nodes if (word := node.arg if isinstance(node, ast.keyword) else _word(node))}


def involves(span: Span, *traits: Trait) -> bool:
    """Whether any name in a node is that of an operator with one of these traits."""
    return any(operators.operator(word).has(*traits) for word in words_in(span))


def is_constant(span: Span | None, value: object) -> bool:
    return span is not None and isinstance(span.node, ast.Constant) and span.node.value is value


def is_argument(variable: Span) -> bool:
    """Whether a variable is a parameter of the function that it is in."""
    declared = ast.walk(getattr(variable.scope, "args", variable.node))
    return any(isinstance(node, ast.arg) and node.arg == variable.text for node in declared)


def calls_in(statements: Iterable[Span], function: str) -> list[Span]:
    return [part for statement in statements for part in parts(statement) if called(part) == function]


def reads(span: Span, name: str) -> list[Span]:
    """Where a variable is read within a node."""
    loads = (part for part in parts(span) if isinstance(getattr(part.node, "ctx", None), ast.Load))
    return [part for part in loads if part.text == name]


def following(statement: Span) -> list[Span]:
    block = statement.block
    return block[block.index(statement) + 1 :]


class Index:
    """The names in a document. `modules` are those that a plain `import` binds, and `words` all others."""

    def __init__(self, document: Document) -> None:
        self.calls: dict[str, list[Span]] = {}
        self.variables: set[str] = set()
        self.modules: set[str] = set()
        self.words: set[str] = set()
        tree = parse(document.code)
        for node, parent in tree.parents.items():
            if isinstance(node, ast.Call):
                self.calls.setdefault(called(call := Span(document, tree, node)), []).append(call)
            elif isinstance(node, ast.Name | ast.Attribute):
                self.words.add(_word(node))
                if isinstance(node, ast.Name):
                    self.variables.add(node.id)
            elif isinstance(node, ast.alias):
                self.words.update(f"{getattr(parent, 'module', '')}.{node.name}".split("."))
                if isinstance(parent, ast.Import) and node.asname is None:
                    self.modules.add(names.first_word(node.name))


index_of = lru_cache(maxsize=256)(Index)


def calls_of(function: str, document: Document) -> list[Span]:
    """The calls of a function or class of this name, from the last up."""
    return sorted(index_of(document).calls.get(function, ()), key=lambda call: -call.node.lineno)


def uncalled(statements: Iterable[Span], method: str) -> Span | None:
    """A statement that names a method and forgets the brackets."""
    bare = (each for each in statements if isinstance(each.node, ast.Expr))
    return next((each for each in bare if getattr(names.value_of(each.node), "attr", "") == method), None)
