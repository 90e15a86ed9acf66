"""Finds the call stack and the module of a call, cheaply enough to do it for every one."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from msgspec import Struct

from gradviz.capture import private
from gradviz.capture.private import MODULE_CALL
from gradviz.model.records import Document, Frame, ModuleRecord, Site
from gradviz.source import documents
from gradviz.source.syntax import position

MAX_SITES = 50_000
MAX_FOLLOWERS = 3
_KEEP, _OUTERMOST, _SKIP, _MODULE_CALL = range(4)
COMPILED = "Code compiled by `torch.compile` was seen only from outside, and not line by line."
_INTERCEPTORS = ("__torch_function__", "__torch_dispatch__")  # they pass on a call that another line made
_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep

documents.add_library(str(Path(torch.__file__).parent))


class _Stack(Struct, eq=False):
    """Every frame's code and offset, innermost first, and the stacks that have lately come next.

    It `is_cut` if it ends at the user's outermost frame, whatever lies beyond that.
    """

    frames: tuple[tuple[CodeType, int], ...]
    is_cut: bool
    site: Site
    followers: "tuple[_Stack, ...]" = ()


class Sites:
    def __init__(self, cannot_see: Callable[[str], None]) -> None:
        self._cannot_see = cannot_see
        # Code objects hash slowly and compare by content, so they go by id and are kept alive here.
        self._roles: dict[int, int] = {}
        self._codes: dict[int, tuple[CodeType, Document | None]] = {}
        self._sites: dict[tuple[int, ...], Site] = {}
        self._stacks: dict[tuple[int, ...], _Stack] = {}
        self._last = _Stack((), False, Site())
        self._order = count()
        self._saw_saved_hooks = False
        self._frames: dict[tuple[int, object], Frame] = {}
        self._documents: dict[str, Document] = {}
        self._modules: dict[int, tuple[weakref.ref[torch.nn.Module], ModuleRecord]] = {}
        self.globals: dict[int, dict[str, Any]] = {}

    @property
    def documents(self) -> tuple[Document, ...]:
        """The user's files and cells that have run so far, in the order that they were first seen."""
        return tuple(self._documents.values())

    def begin(self) -> None:
        """Marks the user's function that starts the trace, so that no stack is walked beyond it."""
        if not self._saw_saved_hooks:
            private.Unpacking.allow_from_now()
        self._documents.clear()  # a cell or file may have changed since an earlier run
        for frame in self.user_frames():
            self._roles[id(frame.f_code)] = _OUTERMOST
            break

    def current(self, depth: int = 1) -> tuple[Site, ModuleRecord | None]:
        """`depth` frames are known to be gradviz's own, and are not looked at.

        Programs repeat themselves, and it is cheaper to confirm a stack that came next before.
        """
        top = sys._getframe(depth + 1)
        for stack in self._last.followers:
            frame: FrameType | None = top
            call = None
            for code, offset in stack.frames:
                if frame is None or frame.f_lasti != offset or frame.f_code is not code:
                    break
                if code is MODULE_CALL and call is None:
                    call = frame
                frame = frame.f_back
            else:
                if frame is None or stack.is_cut:
                    break
        else:
            stack, call = self._look_up(top)
            self._last.followers = (stack, *self._last.followers[: MAX_FOLLOWERS - 1])
        self._last = stack
        return stack.site, None if call is None else self.module(call.f_locals["self"])

    def _look_up(self, frame: FrameType | None) -> tuple[_Stack, FrameType | None]:
        """The stack from this frame outwards, and its innermost call of a module."""
        roles = self._roles
        key: list[int] = []
        call, role = None, _KEEP
        while frame is not None and role is not _OUTERMOST:
            try:
                role = roles[code := id(frame.f_code)]
            except KeyError:
                role = self._learn(frame)
            key += code, frame.f_lasti
            if role is _MODULE_CALL and call is None:
                call = frame
            frame = frame.f_back
        flat = tuple(key)
        return self._stacks.get(flat) or self._make_stack(flat, is_cut=role is _OUTERMOST), call

    def _make_stack(self, key: tuple[int, ...], is_cut: bool) -> _Stack:
        if len(self._stacks) >= MAX_SITES:
            self._forget_stacks()
        pairs = list(zip(key[::2], key[1::2], strict=True))
        kept = tuple(part for pair in pairs if self._roles[pair[0]] in (_KEEP, _OUTERMOST) for part in pair)
        frames = tuple([(self._codes[code][0], offset) for code, offset in pairs])
        stack = self._stacks[key] = _Stack(frames, is_cut, self._sites.get(kept) or self._make(kept))
        return stack

    def _forget_stacks(self) -> None:
        for stack in (self._last, *self._stacks.values()):
            stack.followers = ()
        self._stacks.clear()

    def of_error(self, error: BaseException) -> Site:
        """Where an exception was raised."""
        key: list[int] = []
        traceback = error.__traceback__
        while traceback is not None:
            frame = traceback.tb_frame
            role = self._roles.get(id(frame.f_code))
            if (self._learn(frame) if role is None else role) not in (_SKIP, _MODULE_CALL):
                key[:0] = id(frame.f_code), traceback.tb_lasti
            traceback = traceback.tb_next
        return self._make(tuple(key))

    def release_globals(self) -> None:
        """Lets go of the user's variables. They are found again as their code next runs."""
        self.globals.clear()
        self._roles.clear()
        self._forget_stacks()

    def module(self, module: torch.nn.Module) -> ModuleRecord:
        known = self._modules.get(id(module))
        if known is None or known[0]() is not module:
            known = self._modules[id(module)] = weakref.ref(module), ModuleRecord(type(module).__name__)
        known[1].training = module.training
        return known[1]

    def live_modules(self) -> list[tuple[torch.nn.Module, ModuleRecord]]:
        self._modules = {key: known for key, known in self._modules.items() if known[0]() is not None}
        return [(module, record) for ref, record in self._modules.values() if (module := ref()) is not None]

    def is_own(self, frame: FrameType) -> bool:
        """Whether a frame runs the user's code."""
        if id(frame.f_code) not in self._roles:
            self._learn(frame)
        return self._codes[id(frame.f_code)][1] is not None

    def user_frames(self) -> Iterator[FrameType]:
        """The live frames of the user's code, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if self.is_own(frame):
                yield frame
            if self._roles[id(frame.f_code)] == _OUTERMOST:
                return
            frame = frame.f_back

    def _learn(self, frame: FrameType) -> int:
        code = frame.f_code
        document, role = None, _KEEP
        if code is MODULE_CALL:
            role = _MODULE_CALL
        elif code.co_filename.startswith(_OWN_FOLDER):
            role = _SKIP
        elif code.co_filename.startswith("<eval_with_key>") or "torchinductor_" in code.co_filename:
            self._cannot_see(COMPILED)
        elif not documents.is_library(code.co_filename) and code.co_name not in _INTERCEPTORS:
            if code.co_filename not in self._documents:
                self._documents[code.co_filename] = documents.read(code.co_filename)
            document = (
                self._codes[id(code)][1] if id(code) in self._codes else self._documents[code.co_filename]
            )
            self.globals[id(frame.f_globals)] = frame.f_globals
            if code.co_name == "<module>":
                role = _OUTERMOST
        self._codes[id(code)] = code, document
        self._roles[id(code)] = role
        return role

    def _frame(self, code_id: int, offset: int) -> Frame:
        """Python makes a hot call from another instruction than a cold one, so go by source position."""
        code, document = self._codes[code_id]
        frame = Frame(code, offset, document)
        return self._frames.setdefault((code_id, position(frame)), frame) if document else frame

    def _make(self, key: tuple[int, ...]) -> Site:
        self._saw_saved_hooks |= private.Unpacking.forbid_under_hooks()
        if len(self._sites) >= MAX_SITES:
            self._sites.clear()
        stack = [self._frame(code, offset) for code, offset in zip(key[::2], key[1::2], strict=True)]
        usual = tuple(part for frame in stack for part in (id(frame.code), frame.offset))
        if usual != key:
            site = self._sites[key] = self._sites.get(usual) or self._make(usual)
            return site
        # Generated code, such as a dataclass's `__init__`, has no source and is not the user's line.
        own = [i for i, frame in enumerate(stack) if frame.document and frame.document.code]
        own = own or [i for i, frame in enumerate(stack) if frame.document]
        applies = [i for i, frame in enumerate(stack) if frame.code is private.FUNCTION_APPLY]
        caller = key[2 * applies[-1] + 2 :] if applies else None
        site = self._sites[key] = Site(
            frames=tuple(stack[i] for i in own),
            library=tuple(stack[: own[0]] if own else stack),
            function_call=None if caller is None else self._sites.get(caller) or self._make(caller),
            order=next(self._order),
        )
        return site
