"""Searches the syntax for calls, their parts, and the uses of a variable."""

import ast
from collections.abc import Iterable, Iterator

from gradviz.model.records import Document
from gradviz.source import names
from gradviz.source.edits import source
from gradviz.source.syntax import Span, parse


def called(span: Span) -> str:
    """The last word of the function that a call names, or "" for anything else."""
    return names.last_word(span.at(span.node.func).text) if isinstance(span.node, ast.Call) else ""


def receiver(call: Span) -> str:
    """What a method is called on."""
    function = call.node.func if isinstance(call.node, ast.Call) else None
    return source(call.at(function.value)) if isinstance(function, ast.Attribute) else ""


def keyword(call: Span, name: str) -> Span | None:
    keywords = call.node.keywords if isinstance(call.node, ast.Call) else []
    return next((call.at(each.value) for each in keywords if each.arg == name), None)


def parts(span: Span) -> Iterator[Span]:
    """The expressions within a node, outer ones first."""
    return (span.at(node) for node in ast.walk(span.node) if isinstance(node, ast.expr))


def calls_in(statements: Iterable[Span], function: str) -> list[Span]:
    return [part for statement in statements for part in parts(statement) if called(part) == function]


def reads(span: Span, name: str) -> list[Span]:
    """Where a variable is read within a node."""
    loads = (part for part in parts(span) if isinstance(getattr(part.node, "ctx", None), ast.Load))
    return [part for part in loads if part.text == name]


def following(statement: Span) -> list[Span]:
    block = statement.block
    return block[block.index(statement) + 1 :]


def calls_of(function: str, document: Document) -> list[Span]:
    """The calls of a function or class of this name, from the last up."""
    tree = parse(document.code)
    calls = (Span(document, tree, node) for node in tree.parents if isinstance(node, ast.Call))
    return sorted((call for call in calls if called(call) == function), key=lambda call: -call.node.lineno)


def uncalled(statements: Iterable[Span], method: str) -> Span | None:
    """A statement that names a method and forgets the brackets."""
    bare = (each for each in statements if isinstance(each.node, ast.Expr))
    return next((each for each in bare if each.text.endswith("." + method)), None)
