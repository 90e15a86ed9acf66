"""Knows each code object that has run: whose it is, its source, and the globals that it ran with."""

import os
import sys
import threading
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from gradviz.capture.compat import compiler, schemas
from gradviz.capture.compat.api import MODULE_CALL
from gradviz.capture.outlet import Outlet
from gradviz.model.records import Document, Frame
from gradviz.source import documents, running, signatures
from gradviz.source.syntax import position

COMPILED = "Code compiled by `torch.compile` was seen only from outside, and not line by line."
OUTDATED = "`{}` changed since it was imported, and its old code ran."
_INTERCEPTORS = ("__torch_function__", "__torch_dispatch__")  # they pass on a call that another line made
_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep

documents.add_library(str(Path(torch.__file__).parent))
signatures.add_describer(schemas.describe)
running.add_compiler(compiler.has_written)


class Role(Enum):
    LIBRARY = auto()
    USER = auto()
    OUTERMOST = auto()
    """The user's, and no stack is walked beyond it."""
    OWN = auto()
    MODULE_CALL = auto()


class Codes:
    """Code objects hash slowly and compare by content, so they go by id and are kept alive here."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self.roles: dict[int, Role] = {}
        self._known: dict[int, tuple[CodeType, Document | None]] = {}
        self._frames: dict[tuple[int, object], Frame] = {}
        self._documents: dict[str, Document] = {}
        self._globals: dict[str, dict[str, Any]] = {}
        self._thread = threading.get_ident()

    def __len__(self) -> int:
        return len(self._known)

    @property
    def documents(self) -> tuple[Document, ...]:
        """The user's files and cells that have run so far, in the order that they were first seen."""
        return tuple(self._documents.values())

    @property
    def globals(self) -> list[dict[str, Any]]:
        """The namespaces of those files and cells."""
        return list({id(each): each for each in self._globals.values()}.values())

    def begin(self) -> None:
        """Marks the user's function that starts the trace as the outermost."""
        self._thread = threading.get_ident()
        self._documents.clear()  # a cell or file may have changed since an earlier run
        for frame in self.user_frames():
            self.roles[id(frame.f_code)] = Role.OUTERMOST
            break

    def end(self) -> None:
        """Lets go of the user's variables. They are found again as their code next runs."""
        self._globals.clear()
        self.roles.clear()

    def forget(self) -> None:
        """Forgets all but the outermost code. A program that compiles as it goes would fill the memory."""
        self.roles = {key: role for key, role in self.roles.items() if role is Role.OUTERMOST}
        self.roles = dict(list(self.roles.items())[:64])
        self._known = {key: self._known[key] for key in self.roles}
        self._frames.clear()

    def add_globals(self, variables: dict[str, Any]) -> None:
        self._globals[""] = variables

    def role_of(self, frame: FrameType) -> Role:
        return self.roles.get(id(frame.f_code)) or self._learn(frame)

    def is_users(self, frame: FrameType) -> bool:
        return self.role_of(frame) in (Role.USER, Role.OUTERMOST)

    def user_frames(self) -> Iterator[FrameType]:
        """The live frames of the user's code, innermost first. Another thread's go on in the traced one."""
        tops: list[FrameType | None] = [sys._getframe(1)]
        if threading.get_ident() != self._thread:
            tops.append(sys._current_frames().get(self._thread))
        for frame in tops:
            while frame is not None:
                if self.is_users(frame):
                    yield frame
                if self.role_of(frame) is Role.OUTERMOST:
                    return
                frame = frame.f_back

    def code(self, code_id: int) -> CodeType:
        return self._known[code_id][0]

    def frame(self, code_id: int, offset: int) -> Frame:
        """Python makes a hot call from another instruction than a cold one, so go by source position."""
        code, document = self._known[code_id]
        frame = Frame(code, offset, document)
        return self._frames.setdefault((code_id, position(frame)), frame) if document else frame

    def _learn(self, frame: FrameType) -> Role:
        code, filename = frame.f_code, frame.f_code.co_filename
        document, role = None, Role.LIBRARY
        if code is MODULE_CALL:
            role = Role.MODULE_CALL
        elif filename.startswith(_OWN_FOLDER):
            role = Role.OWN
        elif filename.startswith("<eval_with_key>") or "torchinductor_" in filename:
            self._outlet.cannot_see(COMPILED)
        elif not documents.is_library(filename) and code.co_name not in _INTERCEPTORS:
            document = self._read(frame)
            if _outlives_the_call(frame.f_globals, self._documents[filename]):
                self._globals[filename] = frame.f_globals
            role = Role.OUTERMOST if code.co_name == "<module>" else Role.USER
        self._known[id(code)] = code, document
        self.roles[id(code)] = role
        return role

    def _read(self, frame: FrameType) -> Document:
        code, filename = frame.f_code, frame.f_code.co_filename
        is_first = filename not in self._documents
        document = documents.read(filename) if is_first else self._documents[filename]
        document = documents.as_loaded(document, code, frame.f_globals if is_first else None)
        self._documents.setdefault(filename, document)
        if document.is_outdated:
            self._outlet.cannot_see(OUTDATED.format(Path(filename).name))
        # A function that an earlier run of a cell defined is still that run's.
        earlier = self._known[id(code)][1] if id(code) in self._known else None
        return earlier if earlier and earlier.is_outdated == document.is_outdated else document


def _outlives_the_call(variables: dict[str, Any], document: Document) -> bool:
    """Whether these globals are a file's, a cell's or a module's. Those made for `eval` must not be held."""
    if document.file is None or (document.has_source and not document.file.startswith("<")):
        return True
    name = variables.get("__name__")
    module = sys.modules.get(name) if type(name) is str else None
    return type(module) is ModuleType and vars(module) is variables
