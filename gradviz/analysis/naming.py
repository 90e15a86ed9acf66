"""The user's names and places for recorded values."""

import ast
from collections.abc import Iterable
from itertools import pairwise

from msgspec.structs import asdict, replace

from gradviz import operators
from gradviz.analysis import words
from gradviz.model.operators import Trait
from gradviz.model.places import Place, Related
from gradviz.model.records import Document, Leaf, Site, Value
from gradviz.source import cells, documents, names, packages, places
from gradviz.source.search import called, calls_of, keyword, receiver
from gradviz.source.syntax import Span, innermost, span_of

Where = Value | Site | Span | Place
_FROM_OUTSIDE = (operators.OUTSIDE, operators.GRADIENT)


def name_of(value: Value) -> str | None:
    """The variable that holds a value, if it has one."""
    if value.leaf is not None and value.leaf.name:
        return value.leaf.name
    site = packages.opened(value.site)
    if value.op in _FROM_OUTSIDE:
        given = names.argument(site, value.index)
        return value.names[0] if value.names else given and given.text
    if site is not value.site and (own := [name for name in value.variables if name.isidentifier()]):
        return own[-1]
    if receiver := _seen_in(value, names.receivers(value.site)) or _receiver(value, site):
        return names.without_index(receiver).text
    if value.op.in_place and (target := names.written(site)):
        return target.text
    return value.names[0] if value.names else None


def _seen_in(value: Value, variables: list[Span]) -> Span | None:
    return next((each for each in variables if each.text in value.variables), None)


def _receiver(value: Value, site: Site) -> Span | None:
    """Several variables line up with a call's results only if nothing, such as a loader, came between."""
    receivers = names.receivers(site)
    if len(receivers) > 1:
        is_passed_on = len(site.library) > 2 and not site.passes_through("Module._call_impl")
        if is_passed_on or isinstance(receivers[0].statement.node, ast.For):
            return None
    return receivers[min(value.index, len(receivers) - 1)] if receivers else None


def call_text(site: Site, fallback: str) -> str:
    """What the user wrote at a site."""
    span = innermost(site)
    if span is None:
        return fallback
    is_target = isinstance(getattr(span.node, "ctx", None), ast.Store)
    return names.abbreviate(span.statement if is_target else span)


def quoted_call(site: Site, fallback: str) -> str:
    return words.code(call_text(site, fallback))


def expression(value: Value) -> str:
    """The code that made a value: the user's, or that of the package which they called."""
    return call_text(packages.opened(value.site), value.op.name)


def text_of(value: Value) -> str:
    """A value's name, or else the expression that made it."""
    return name_of(value) or expression(value)


def operand_text(user: Value, source: Value) -> str:
    """How the call `user` refers to one of its operands."""
    site, position = packages.opened(user.site), user.inputs.index(source) if source in user.inputs else None
    lines_up = position == 0 or (position == 1 and user.op.has(Trait.LOSS, Trait.ARITHMETIC))
    given = names.argument(site, position or 0) if lines_up else None
    direct = packages.opened(source.site).frames[:1] != site.frames[:1] or source.op in _FROM_OUTSIDE
    return given.text if given and direct and source.leaf is None else text_of(source)


def operation(value: Value) -> str:
    """The operation in backticks, with its module where a library ran it."""
    module = module_of(value) if in_library_module(value) else None
    return words.code(value.op.name) + (f" in {words.code(module)}" if module else "")


def in_library_module(value: Value) -> bool:
    """Whether the call was made by a layer that the user did not write."""
    return value.module is not None and value.site.passes_through("Module._call_impl")


def quoted(value: Value) -> str:
    return words.code(expression(value))


def module_of(value: Value) -> str | None:
    return value.module and (value.module.name or value.module.kind)


def place_of(at: Where) -> Place:
    if isinstance(at, Value):
        return places.of_site(at.site, module_of(at))
    return places.of_site(at) if isinstance(at, Site) else places.of_span(at) if isinstance(at, Span) else at


def shown(at: Where, site: Site | None = None) -> Place:
    """A finding's place. For a value, or a call at this `site`, it has the line inside a package too."""
    site = at.site if isinstance(at, Value) else site
    return replace(place_of(at), inside=line) if site and (line := packages.line_at(site)) else place_of(at)


def mention(at: Where | None, role: str, label: str) -> Related | None:
    return None if at is None else Related(**asdict(shown(at)), role=role, label=label)


def leaf_names(leaves: Iterable[Leaf]) -> list[str]:
    return list(dict.fromkeys(leaf.name for leaf in leaves if leaf.name))


def one_per_layer(paths: Iterable[str]) -> list[str]:
    """The same paths, with one of each layer first, so that a short list shows the most."""
    found = list(dict.fromkeys(paths))
    firsts = set({path.rpartition(".")[0] or path: path for path in reversed(found)}.values())
    return sorted(found, key=lambda path: path not in firsts)


def parameters(paths: Iterable[str]) -> str:
    """Words for some parameters."""
    return words.listed(map(words.code, one_per_layer(paths)), 2, "more parameters") or "the parameters"


def spans_of(site: Site) -> list[Span]:
    return [span for frame in site.frames if (span := span_of(frame))]


def model_call(site: Site) -> Span | None:
    """The user's call of the outermost module on a stack."""
    spans = spans_of(site)
    inside = [at for at, span in enumerate(spans[:-1]) if span.function_name == "forward"]
    return spans[inside[-1] + 1] if inside else next(iter(spans), None)


def assigned_at(site: Site) -> set[str]:
    """The variables that the statements on a stack bind."""
    return {target.text for span in spans_of(site) for target in names.targets(span.statement)}


def is_in_closure(site: Site) -> bool:
    """Whether a site is in a function that was handed to an optimizer's `step`."""
    calls = (span_of(caller) for inner, caller in pairwise(site.frames) if inner.code.co_name != "step")
    given = (call for call in calls if call and (call.arguments or keyword(call, "closure")))
    return any(called(call) == "step" and receiver(call) for call in given)


def documents_near(site: Site, more: Iterable[Document] = ()) -> list[Document]:
    """Where to look for a definition: the code on the stack, other code that ran, then earlier cells."""
    earlier = map(documents.of_cell, cells.newest_first())
    on_stack = [frame.document for frame in site.frames if frame.document]
    return list(dict.fromkeys([*on_stack, *more, *earlier]))


def calls_near(function: str, site: Site) -> list[Span]:
    return [call for document in documents_near(site) for call in calls_of(function, document)]


def origin_of(value: Value) -> Span | None:
    """The statement that made a tensor which no traced call made, found from its first use or its name."""
    given = names.argument(value.site, value.index)
    if given is not None and (found := names.definition(given, spans_of(value.site)[1:])):
        return found
    known = [*([names.without_index(given).text] if given else []), *value.names]
    return next((each for name in known for each in names.bindings(name, documents_near(value.site))), None)
