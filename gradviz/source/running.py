"""Tells whether a text is the source of the code that is running."""

import ast
import dis
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

from gradviz.model.records import Document
from gradviz.source.syntax import Function, parse

_DYNAMO = ("torch_dynamo_resume_in", "__compiled_fn", "__resume_at", "__import_")
_PLAIN = (str, bytes, int, float, type(None))
_NAMING = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst, *dis.hascompare})
# Python 3.13 joins two variables in one instruction, and 3.14 keeps a small number in the instruction itself.
_TELLING = re.compile("BINARY_OP|IS_OP|CONTAINS_OP|LOAD_SMALL_INT|.*_FAST.*_FAST.*")
_compilers: list[Callable[[CodeType], bool]] = []


def is_source_of(code: CodeType, document: Document) -> bool:
    """If the same code stands elsewhere in the text, the document is told where.

    Import hooks add checks to code, as pytest does to asserts, so it may also hold more than the text.
    """
    candidates = _compiled(document.code).get(code.co_name, ())
    if code in candidates or any(_is_instrumented(code, each, document.code) for each in candidates):
        return True
    own = _instructions(code)
    twins = [each for each in candidates if [*map(_meaning, _instructions(each))] == [*map(_meaning, own)]]
    twins = [each for each in twins if each.co_qualname == code.co_qualname] or twins
    if len(twins) == 1:
        pairs = zip(own, _instructions(twins[0]), strict=True)
        document.moved[id(code)] = code, [(ours.offset, theirs.positions) for ours, theirs in pairs]
    return len(twins) == 1


def is_compilers(code: CodeType) -> bool:
    """`torch.compile` writes code of its own under the user's file name and lines."""
    is_named = any(name.startswith(_DYNAMO) for name in (code.co_name, *code.co_names))
    return is_named or any(has_written(code) for has_written in _compilers)


def add_compiler(has_written: Callable[[CodeType], bool]) -> None:
    """For the code that it writes with none of its own names."""
    _compilers.append(has_written)


def functions_of(filename: str, variables: Mapping[str, object]) -> Iterator[FunctionType]:
    """A module's functions and the methods of its classes, as far as they are from this file."""
    pending = list(variables.values())
    classes = (each for each in pending if issubclass(type(each), type))
    own = [each for each in classes if vars(each).get("__module__") == variables.get("__name__")]
    for item in (*pending, *(member for each in own for member in vars(each).values())):
        plain = item.__func__ if type(item) in (staticmethod, classmethod) else item  # type: ignore[attr-defined]
        function = vars(plain).get("__wrapped__", plain) if type(plain) is FunctionType else None
        if type(function) is FunctionType and function.__code__.co_filename == filename:
            yield function


def has_defaults_of(function: FunctionType, text: str) -> bool:
    """Default arguments are no part of a function's code, so they are compared with those written."""
    code = function.__code__
    positional = reversed(code.co_varnames[: code.co_argcount])
    own = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    own |= function.__kwdefaults__ or {}
    candidates = _defaults(text).get(code.co_name, [])
    return not candidates or any(
        written.keys() == own.keys() and all(_may_give(written[name], own[name], function) for name in own)
        for written in candidates
    )


@lru_cache(maxsize=64)
def _defaults(text: str) -> dict[str, list[dict[str, ast.expr]]]:
    found: dict[str, list[dict[str, ast.expr]]] = {}
    for node in parse(text).parents:
        if isinstance(node, Function):
            positional = reversed([*node.args.posonlyargs, *node.args.args])
            pairs = [
                *zip(positional, reversed(node.args.defaults), strict=False),
                *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
            ]
            found.setdefault(node.name, []).append({name.arg: value for name, value in pairs if value})
    return found


def _may_give(written: ast.expr, value: object, function: FunctionType) -> bool:
    """Only constants and a module's functions and classes tell; running may have changed the rest."""
    with suppress(ValueError, TypeError):
        hash(constant := ast.literal_eval(written))
        return type(constant) is type(value) and constant == value
    owner, *path = ast.unparse(written).split(".")
    item = function.__globals__.get(owner)
    for name in path:
        item = vars(item).get(name) if type(item) is ModuleType else None
    # By name, as a library may have wrapped or reloaded it since.
    return not (path and callable(item)) or _name_of(item) == _name_of(value)


def _name_of(item: object) -> object:
    is_named = issubclass(type(item), type | FunctionType | BuiltinFunctionType)
    return getattr(item, "__name__", None) if is_named else None


def defines(text: str, code: CodeType) -> bool:
    """A reload leaves behind the functions that the new text no longer has."""
    return code.co_name in _compiled(text)


@lru_cache(maxsize=64)
def _compiled(text: str) -> dict[str, list[CodeType]]:
    pending: list[CodeType] = []
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        pending.append(compile(text, "<source>", "exec", dont_inherit=True))
    found: dict[str, list[CodeType]] = {}
    for code in pending:
        found.setdefault(code.co_name, []).append(code)
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Without those that depend on the layout, or on which names the rest of the file imports."""
    return [
        each for each in dis.get_instructions(code) if each.opname not in ("NOP", "PUSH_NULL", "EXTENDED_ARG")
    ]


def _meaning(instruction: dis.Instruction) -> tuple[str, str]:
    value = instruction.argval
    if isinstance(value, CodeType):
        value = [*map(_meaning, _instructions(value))]
    return instruction.opname.replace("METHOD", "ATTR"), "" if instruction.opcode in dis.hasjrel else repr(
        value
    )


def _is_instrumented(running: CodeType, written: CodeType, text: str) -> bool:
    """Whether it has every name, number and operator of the text in the same place, and no other line."""
    tree = parse(text)
    asserts = (node for node in tree.parents if isinstance(node, ast.Assert))
    exempt = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    wanted = {mark for mark in _marks(written) if mark[0].lineno not in exempt}
    lines = {line for line, *_ in running.co_positions() if line and line > running.co_firstlineno}
    code_lines = {getattr(node, "lineno", None) for node in tree.parents}
    code_lines.update(line for line, *_ in written.co_positions())
    return wanted <= _marks(running) and lines <= code_lines


def _marks(code: CodeType) -> set[tuple[dis.Positions, object]]:
    return {
        (each.positions, each.argrepr if each.opname == "BINARY_OP" else each.argval)
        for each in dis.get_instructions(code)
        if each.positions and each.positions.end_col_offset and each.argval is not None
        if _TELLING.fullmatch(each.opname) or (each.opcode in _NAMING and isinstance(each.argval, _PLAIN))
    }
