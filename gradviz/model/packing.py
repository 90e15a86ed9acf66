"""Format 2: a trace whose bulk is compressed into one text. src/model/packing.ts reads it in the browser.

A graph's tables are stored by column, with ids as differences. A repeated block is then the same run of
values in every column, and DEFLATE stores such a run once.
"""

import base64
import zlib
from typing import Any

import msgspec

from gradviz.model.trace import FORMAT

PACKED_FORMAT = 2
MAX_UNPACKED_BYTES = 64 * 2**20
MAX_UNPACKED_VALUES = 3_000_000

_READABLE = ("findings", "blind_spots", "error")
_SMALL = 1_000
_TABLES = {"nodes": ("id", "place"), "edges": ("source", "target"), "places": ()}
_DIFFERENCES = "+"

Json = dict[str, Any]


class TooLargeError(ValueError):
    def __init__(self) -> None:
        super().__init__("its packed part expands beyond the limit")


class _Bulk(msgspec.Struct):
    fields: Json
    graphs: list[Json | None]


def pack(trace: Json) -> Json:
    """Findings and small fields stay readable. Raises `TooLargeError` for what no reader would take."""
    fields = {
        name: _by_column(value) if name == "graph" else value
        for name, value in trace.items()
        if name not in _READABLE and len(msgspec.json.encode(value)) > _SMALL
    }
    findings = trace["findings"]
    content = msgspec.json.encode(_Bulk(fields, [_by_column(each["graph"]) for each in findings]))
    _check_size(content)
    return {name: value for name, value in trace.items() if name not in fields} | {
        "format": PACKED_FORMAT,
        "findings": [each | {"graph": None} for each in findings],
        "packed": base64.b64encode(zlib.compress(content)).decode(),
    }


def unpack(document: Json) -> Json:
    """The plain trace, still to be validated. Raises ValueError if it is damaged or too large."""
    try:
        stream = zlib.decompressobj()
        packed = base64.b64decode(msgspec.convert(document.get("packed"), str))
        content = stream.decompress(packed, MAX_UNPACKED_BYTES + 1)
        _check_size(content)
        bulk = msgspec.json.decode(content, type=_Bulk)
        trace = {**document, **bulk.fields, "format": FORMAT}
        del trace["packed"]
        findings = zip(msgspec.convert(trace.get("findings", []), list[Json]), bulk.graphs, strict=True)
        trace["findings"] = [each | {"graph": _by_row(graph)} for each, graph in findings]
        return trace | {"graph": _by_row(trace.get("graph"))}
    except TooLargeError:
        raise
    except (ValueError, TypeError, zlib.error, msgspec.MsgspecError, RecursionError):
        raise ValueError("its packed part is damaged") from None


def _check_size(content: bytes) -> None:
    """A value takes far more memory than its few bytes of JSON, so values are counted too."""
    if len(content) > MAX_UNPACKED_BYTES or sum(map(content.count, b",[{")) > MAX_UNPACKED_VALUES:
        raise TooLargeError


def _by_column(graph: Json | None) -> Json | None:
    return graph and graph | {table: _columns(graph[table], ids) for table, ids in _TABLES.items()}


def _columns(rows: list[Json], ids: tuple[str, ...]) -> Json:
    """Null stands for a field that a row lacks. Here, a field that can be null defaults to it."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        column, last = [row.get(name) for row in rows], 0
        if name in ids:
            for at, value in enumerate(column):
                if value is not None:
                    column[at], last = value - last, value
        columns[_DIFFERENCES + name if name in ids else name] = column
    return columns


def _by_row(graph: object) -> object:
    if not isinstance(graph, dict):
        return graph
    return graph | {table: _rows(graph[table]) for table in _TABLES if isinstance(graph.get(table), dict)}


def _rows(table: Json) -> list[Json]:
    columns = msgspec.convert(table, dict[str, list[Any]])
    for name, column in columns.items():
        last = 0
        for at, value in enumerate(column if name.startswith(_DIFFERENCES) else ()):
            if value is not None:
                column[at] = last = last + value
    names = [name.removeprefix(_DIFFERENCES) for name in columns]
    return [
        {name: value for name, value in zip(names, row, strict=True) if value is not None}
        for row in zip(*columns.values(), strict=True)
    ]
