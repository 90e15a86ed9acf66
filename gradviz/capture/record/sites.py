"""Finds the call stack and the module of a call, cheaply enough to do it for every one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from threading import get_ident
from types import CodeType, FrameType
from typing import NamedTuple

from msgspec import Struct

from gradviz.capture.compat import functions, saved
from gradviz.capture.compat.api import MODULE_CALL
from gradviz.capture.record.code import Codes, Role
from gradviz.capture.record.modules import Modules
from gradviz.capture.schedule import Schedule
from gradviz.model.records import ModuleRecord, Site

MAX_SITES = 50_000
MAX_CODES = 20_000
MAX_DEPTH = 128
"""A stack is read no further than this, or than the innermost frame of the user's if that is further."""
MAX_FOLLOWERS = 3

_Key = tuple[int, ...]
"""Each frame's code, by id, and its offset; innermost first."""


class Origin(NamedTuple):
    """The stack from which a thread has set others to work. Theirs go on from it."""

    thread: int
    frames: tuple[tuple[CodeType, int], ...]


class _Stack(Struct, eq=False):
    """Every frame's code and offset, innermost first, and the stacks that have lately come next.

    If it `is_cut`, it stands for all stacks that begin like it.
    """

    frames: tuple[tuple[CodeType, int], ...]
    is_cut: bool
    site: Site
    followers: "tuple[_Stack, ...]" = ()


@dataclass(eq=False)
class Sites:
    _codes: Codes
    _modules: Modules
    _schedule: Schedule

    def __post_init__(self) -> None:
        self._sites: dict[_Key, Site] = {}
        self._stacks: dict[_Key, _Stack] = {}
        self._last = _Stack((), False, Site())
        self._order = count()
        self._saw_saved_hooks = False
        self._return: tuple[int, Callable[[], None]] | None = None
        self._origin: Origin | None = None

    def origin(self) -> Origin:
        self.current()
        return Origin(get_ident(), self._last.frames)

    def go_on_from(self, origin: Origin | None) -> None:
        self._origin = origin

    @contextmanager
    def beneath(self, origin: Origin) -> Iterator[None]:
        before = self._origin
        try:
            self._origin = origin
            yield
        finally:
            self._origin = before

    def on_return(self, site: Site, action: Callable[[], None]) -> None:
        """Has `action` called when the program next comes to a site that first ran before this one."""
        self._return = site.order, action

    def forget_return(self) -> None:
        self._return = None

    def come_to(self, site: Site) -> None:
        """The program is at this site, by another way than that which `current` has seen."""
        if self._return is not None and site.order < self._return[0]:
            self._return[1]()

    def begin(self) -> None:
        if not self._saw_saved_hooks:
            saved.Unpacking.allow_from_now()
        self._codes.begin()

    def end(self) -> None:
        saved.Unpacking.forbid()
        self._codes.end()
        self._forget_stacks()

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
            if self._schedule.takes.stack_prediction:
                self._last.followers = (stack, *self._last.followers[: MAX_FOLLOWERS - 1])
        self._last = stack
        if self._return is not None and stack.site.order < self._return[0]:
            self._return[1]()
        return stack.site, None if call is None else self._modules.record_of(call.f_locals["self"])

    def of_error(self, error: BaseException) -> Site:
        """Where an exception was raised."""
        key: list[int] = []
        traceback = error.__traceback__
        while traceback is not None:
            if self._codes.role_of(traceback.tb_frame) not in (Role.OWN, Role.MODULE_CALL):
                key += traceback.tb_lasti, id(traceback.tb_frame.f_code)
            traceback = traceback.tb_next
        return self._make(tuple(reversed(key)))

    def _look_up(self, frame: FrameType | None) -> tuple[_Stack, FrameType | None]:
        """The stack from this frame outwards, and its innermost call of a module."""
        if len(self._stacks) >= MAX_SITES or len(self._codes) >= MAX_CODES:
            self._forget_all()
        roles, key = self._codes.roles, list[int]()
        module_call, user, outermost = Role.MODULE_CALL, Role.USER, Role.OUTERMOST
        call, has_user, is_cut = None, False, False
        while frame is not None and not is_cut:
            role = roles.get(code := id(frame.f_code)) or self._codes.role_of(frame)
            key += code, frame.f_lasti
            if role is user:
                has_user = True
            elif role is module_call and call is None:
                call = frame
            is_cut = role is outermost or (has_user and len(key) >= 2 * MAX_DEPTH)
            frame = frame.f_back
        if not is_cut and (origin := self._origin) is not None and origin.thread != get_ident():
            key += (part for each, at in origin.frames if id(each) in roles for part in (id(each), at))
        flat = tuple(key)
        return self._stacks.get(flat) or self._make_stack(flat, is_cut), call

    def _make_stack(self, key: _Key, is_cut: bool) -> _Stack:
        codes, pairs = self._codes, list(zip(key[::2], key[1::2], strict=True))
        hidden = (Role.OWN, Role.MODULE_CALL)
        kept = tuple(part for pair in pairs if codes.roles[pair[0]] not in hidden for part in pair)
        frames = tuple([(codes.code(code), offset) for code, offset in pairs])
        stack = self._stacks[key] = _Stack(frames, is_cut, self._sites.get(kept) or self._make(kept))
        return stack

    def _forget_stacks(self) -> None:
        for stack in (self._last, *self._stacks.values()):
            stack.followers = ()
        self._stacks.clear()

    def _forget_all(self) -> None:
        self._forget_stacks()
        self._sites.clear()
        self._codes.forget()

    def _make(self, key: _Key) -> Site:
        self._saw_saved_hooks |= saved.Unpacking.forbid_under_hooks()
        stack = [self._codes.frame(code, offset) for code, offset in zip(key[::2], key[1::2], strict=True)]
        usual = tuple(part for frame in stack for part in (id(frame.code), frame.offset))
        if usual != key:
            site = self._sites[key] = self._sites.get(usual) or self._make(usual)
            return site
        # Generated code, such as a dataclass's `__init__`, has no source and is not the user's line.
        own = [i for i, frame in enumerate(stack) if frame.document and frame.document.has_source]
        own = own or [i for i, frame in enumerate(stack) if frame.document]
        inside = functions.inner_frames([frame.code for frame in stack])
        caller = key[2 * inside :] if inside else None
        site = self._sites[key] = Site(
            frames=tuple(stack[i] for i in own),
            library=tuple(stack[: own[0]] if own else stack),
            function_call=None if caller is None else self._sites.get(caller) or self._make(caller),
            order=next(self._order),
            wrappers=_shared(frozenset(frame.code.co_qualname for frame in stack if not frame.document)),
        )
        return site


@lru_cache(maxsize=256)
def _shared(names: frozenset[str]) -> frozenset[str]:
    """One set for the many sites that have the same."""
    return names
