"""Reads the code of installed packages that ran between the user's line and torch."""

from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

from gradviz.model.places import PackageLine
from gradviz.model.records import Document, Site
from gradviz.source import documents, places
from gradviz.source.syntax import span_of

_WRAPPERS = tuple(
    f"/torch/{name}.py"
    for name in ("_tensor", "functional", "nn/functional", "overrides", "_jit_internal", "autograd/__init__")
)
_read = lru_cache(maxsize=128)(documents.read)


def is_beneath(site: Site) -> bool:
    """Whether a package other than torch made the call, and not the user's own line."""
    return any(_package_of(frame.code.co_filename) for frame in site.library)


def is_direct(site: Site) -> bool:
    """Whether nothing but the operator's own Python wrapper ran beneath the user's line."""
    files = (frame.code.co_filename for frame in site.library if frame.code.co_name != "__torch_function__")
    return all(Path(file).as_posix().endswith(_WRAPPERS) for file in files)


@lru_cache(maxsize=4096)
def opened(site: Site) -> Site:
    """The same stack, with the packages' frames counted among the user's. It is for names, not for edits."""
    found = {
        index: frame._replace(document=document)
        for index, frame in enumerate(site.library)
        if (document := _source_of(frame.code.co_filename))
    }
    return Site((*found.values(), *site.frames), site.library[: min(found)]) if found else site


def line_at(site: Site) -> PackageLine | None:
    inner = opened(site)
    if inner is site or (span := span_of(inner.frames[0])) is None:
        return None
    code, place = inner.frames[0].code, places.of_span(span)
    name, version = _distribution(_package_of(code.co_filename) or "")
    return PackageLine(
        package=name,
        version=version,
        file="/".join(documents.installed_as(code.co_filename)),
        line=place.line,
        function=code.co_qualname,
        source=place.source,
        column=place.column,
        end_column=place.end_column,
    )


@lru_cache(maxsize=1024)
def _package_of(filename: str) -> str | None:
    parts = documents.installed_as(filename)
    name = Path(parts[0]).stem if parts else None
    return None if name in ("torch", "gradviz") else name


def _source_of(filename: str) -> Document | None:
    return document if _package_of(filename) and (document := _read(filename)).code else None


@cache
def _distribution(package: str) -> tuple[str, str | None]:
    names = _distributions().get(package)
    return (names[0], metadata.version(names[0])) if names else (package, None)


_distributions = cache(metadata.packages_distributions)
