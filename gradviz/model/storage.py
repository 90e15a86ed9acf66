"""Traces as JSON. A saved trace may come from anyone, so reading one checks it before use."""

import json
import os
import re
import shutil
import stat
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from gradviz.model.folding import fold_findings
from gradviz.model.packing import PACKED_FORMAT, TooLargeError, pack, unpack
from gradviz.model.trace import TraceData

if sys.platform != "win32":
    import fcntl

MAX_BYTES = 64 * 2**20
MAX_DEEP_BYTES = 16_000_000
MAX_DEPTH = 32

_TOO_LARGE = f"it is larger than the limit of {MAX_BYTES // 2**20} MiB"
_DRAFT = ".gradviz-{}.partial"
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


class TraceFileError(ValueError):
    """A file is not a trace that this version of gradviz can read."""


class _Header(msgspec.Struct):
    format: int


def encode(value: object) -> bytes:
    """A trace, or any part of one, as UTF-8 JSON."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        # Python keeps undecodable bytes of a file name as lone surrogates, which UTF-8 cannot hold.
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


def to_json_data(value: msgspec.Struct | dict[str, object]) -> dict[str, Any]:
    """Exactly what a JSON reader would get: lists for tuples, and null for NaN."""
    return msgspec.json.decode(encode(value), type=dict[str, Any])


def save(trace: TraceData, path: Path) -> None:
    content = encode(trace)
    if trace.fingerprints and len(content) > MAX_DEEP_BYTES:  # they leave a large model's graph little room
        with suppress(TooLargeError):
            content = encode(pack(to_json_data(trace)))
    if len(content) > MAX_BYTES:  # each finding has a graph of its own
        content = encode(fold_findings(trace, 500))
    if len(content) > MAX_BYTES:
        raise TraceFileError(f"cannot save {path}: {_TOO_LARGE}")
    write_atomically(path, content)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a draft and rename it, so that nobody reads half a file. Drafts of killed writers go first."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot write {path}: it exists and is not a regular file")
    for draft in target.parent.glob(_DRAFT.format("*")):
        _remove_if_abandoned(draft)
    try:
        while not _write_and_rename(target, content):
            pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _write_and_rename(target: Path, content: bytes) -> bool:
    """False if another writer removed the draft in the instant before it was locked."""
    draft = target.with_name(_DRAFT.format(uuid.uuid4().hex))
    try:
        with draft.open("xb") as file:
            if sys.platform != "win32":
                with suppress(OSError):  # where there are no locks, no draft counts as abandoned
                    fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(OSError):  # there may be no old file, or a file system without modes
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # Windows renames no open file
            with suppress(FileNotFoundError):
                draft.replace(target)
                return True
        return False
    finally:
        draft.unlink(missing_ok=True)


def _remove_if_abandoned(draft: Path) -> None:
    """A writer's lock ends with its process, however that ends. Windows removes no open file."""
    with suppress(OSError):
        if sys.platform == "win32":
            draft.unlink()
        elif draft.is_file():
            with draft.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                draft.unlink()


def load(path: Path) -> TraceData:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise TraceFileError("it is not a regular file")
        if status.st_size > MAX_BYTES:
            raise TraceFileError(_TOO_LARGE)
        return decode(path.read_bytes())
    except TraceFileError as error:
        raise TraceFileError(f"cannot load {path}: {error}") from None


def decode(content: bytes) -> TraceData:
    content = content.removeprefix(b"\xef\xbb\xbf").strip()
    if not content:
        raise TraceFileError("it is empty")
    if not content.startswith(b"{"):
        raise TraceFileError("it is not a gradviz trace, which is a JSON object")
    if _nests_too_deeply(content):
        raise TraceFileError(f"it is nested more than {MAX_DEPTH} levels deep, which no trace is")
    version = _format_of(content)
    if version > PACKED_FORMAT:
        raise TraceFileError(
            f"it has format {version}, and this gradviz reads up to format {PACKED_FORMAT}; upgrade gradviz"
        )
    if version < 1:
        raise TraceFileError(f"it is not a gradviz trace: there is no format {version}")
    try:
        if version == PACKED_FORMAT:
            return msgspec.convert(unpack(msgspec.json.decode(content)), TraceData)
        return msgspec.json.decode(content, type=TraceData)
    except (msgspec.DecodeError, ValueError) as error:
        raise TraceFileError(f"it is not a valid trace: {error}") from None


def _format_of(content: bytes) -> int:
    try:
        return msgspec.json.decode(content, type=_Header).format
    except msgspec.ValidationError:
        raise TraceFileError("it is not a gradviz trace: it has no `format` number") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TraceFileError(f"it is truncated or damaged: {error}") from None


def _nests_too_deeply(content: bytes) -> bool:
    """Checked apart from parsing, because the parser recurses into fields that it only skips."""
    structure = _ESCAPE.sub(b"", content).translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE)
    # Dropping adjacent quotes first leaves few pieces to split, and the same brackets outside strings.
    brackets = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    brackets += b"]" * (MAX_DEPTH + 1)  # closes what a truncated file leaves open
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets
