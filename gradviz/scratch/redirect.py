"""Sends what a scratch process does through Python's and torch's file functions to a `Mirror`."""

import functools
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from gradviz.capture.scratch import FILE_FUNCTIONS
from gradviz.scratch.mirror import Mirror

Function = Callable[..., Any]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Checkpoints and logs are written by these too, each with the position of its path and whether it writes.
_OTHERS = (
    ("safetensors", "serialize_file", 1, True),
    ("safetensors", "safe_open", 0, False),
    ("sqlite3", "connect", 0, True),
)
_CHANGED_PATHS = {"os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.truncate": (0,)}


class Redirect(threading.local):
    """Each thread knows whether it is inside one of these functions, whose own calls go to the disk."""

    _is_inside = False

    def __init__(self, mirror: Mirror, folders: dict[int, Path]) -> None:
        self._mirror = mirror
        self._folders = folders

    def install(self) -> None:
        handlers: dict[Function, Function] = {
            io.open: self._open,
            os.open: self._open_descriptor,
            os.scandir: self._scan,
            os.listdir: self._list,
            os.getcwd: lambda real: str(self._mirror.original(Path(real()))),
            os.mkdir: self._create,
            os.symlink: self._link,
            os.link: self._link,
            os.rmdir: functools.partial(self._remove, is_folder=True),
            **dict.fromkeys((os.remove, os.unlink), self._remove),
            **dict.fromkeys((os.rename, os.replace), self._move),
            **dict.fromkeys((os.stat, os.access, os.chdir), self._read),
            **dict.fromkeys((os.lstat, os.readlink), functools.partial(self._read, follows=False)),
            **dict.fromkeys((os.chmod, os.utime, os.truncate), self._change),
        }
        for name in ("listxattr", "getxattr", "setxattr"):
            if hasattr(os, name):
                handlers[getattr(os, name)] = self._change if name == "setxattr" else self._read
        for owner, name, position, writes in FILE_FUNCTIONS:
            handler = functools.partial(self._native, position=position, writes=writes)
            setattr(owner, name, self._wrap(getattr(owner, name), handler))
        for package, name, position, writes in _OTHERS:
            with suppress(ImportError, AttributeError):
                real = getattr(importlib.import_module(package), name)
                handlers[real] = functools.partial(self._native, position=position, writes=writes)
        _replace_everywhere({id(real): self._wrap(real, handler) for real, handler in handlers.items()})
        sys.addaudithook(self._refuse_what_got_past)

    def _wrap(self, real: Function, handler: Function) -> Function:
        def redirected(*arguments: Any, **options: Any) -> Any:
            if self._is_inside:
                return real(*arguments, **options)
            with self._inside(True):
                return handler(real, *arguments, **options)

        # As a class attribute, a builtin is not bound to the instance, and a method of torch's is.
        is_method = "method" in type(real).__name__ and "builtin" not in type(real).__name__
        wrapper = redirected if is_method else functools.partial(redirected)
        for supporters in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if any(real is each for each in supporters):
                supporters.add(wrapper)
        return functools.update_wrapper(wrapper, real, updated=())

    @contextmanager
    def _inside(self, is_inside: bool) -> Iterator[None]:
        was, self._is_inside = self._is_inside, is_inside
        try:
            yield
        finally:
            self._is_inside = was

    def _resolve(self, path: Any, folder: int | None = None, *, follows: bool = True) -> Path | None:
        """None for what is not redirected: an open file, a device, a pipe, or a path that is exempt."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        start = Path.cwd() if folder is None else self._folders.get(folder)
        whole = Path(start or "", os.fsdecode(path))
        if start is None or whole.is_relative_to("/dev"):
            return None
        whole = self._mirror.original(whole)
        keeps_name = not follows and whole.name != ".."
        followed = whole.parent if keeps_name else whole
        end = self._mirror.resolve(followed)
        found = end / whole.name if keeps_name else end
        # The disk does not have the links that this process has made.
        is_exempt = self._mirror.is_exempt(found) and end == followed.resolve()
        return None if is_exempt or found.is_fifo() else found

    def _for_flags(self, path: Path, flags: int) -> Path:
        if not flags & _WRITING:
            return self._mirror.to_read(path)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self._mirror.to_create(path)
        return self._mirror.to_write(path, keeps=not flags & os.O_TRUNC)

    def _open(self, real: Function, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        path = None if options.get("opener") else self._resolve(file)
        if path is None:
            with self._inside(not options.get("opener")):
                return real(file, mode, *arguments, **options)
        flags = {"w": os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_APPEND, "+": os.O_RDWR}
        target = self._for_flags(path, sum(flag for letter, flag in flags.items() if letter in mode))
        is_direct = target == Path(os.fsdecode(file)).resolve()
        return real(file if is_direct else str(target), mode, *arguments, **options)

    def _open_descriptor(
        self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        found = self._resolve(path, dir_fd, follows=not flags & getattr(os, "O_NOFOLLOW", 0))
        target = path if found is None else self._for_flags(found, flags)
        descriptor: int = real(target, flags, mode, dir_fd=dir_fd)
        self._folders.pop(descriptor, None)
        if found is not None:
            self._folders[descriptor] = found
        return descriptor

    def _read(self, real: Function, path: Any, *arguments: Any, follows: bool = True, **options: Any) -> Any:
        follows = options.get("follow_symlinks", follows)
        found = self._resolve(path, options.get("dir_fd"), follows=follows) if self._mirror.changed else None
        return real(path if found is None else self._mirror.to_read(found), *arguments, **options)

    def _change(self, real: Function, path: Any, *arguments: Any, **options: Any) -> Any:
        found = self._resolve(path, options.get("dir_fd"))
        return real(
            path if found is None else self._mirror.to_write(found, keeps=True), *arguments, **options
        )

    def _create(self, real: Function, path: Any, *arguments: Any, **options: Any) -> Any:
        found = self._resolve(path, options.get("dir_fd"), follows=False)
        return real(path if found is None else self._mirror.to_create(found), *arguments, **options)

    def _link(self, real: Function, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
        source = self._resolve(src) if real.__name__ == "link" else None
        src = src if source is None else self._mirror.to_write(source, keeps=True)
        return self._create(functools.partial(real, src), dst, *arguments, **options)

    def _remove(
        self, real: Function, path: Any, *, dir_fd: int | None = None, is_folder: bool = False
    ) -> None:
        found = self._resolve(path, dir_fd, follows=False)
        real(path, dir_fd=dir_fd) if found is None else self._mirror.remove(found, is_folder=is_folder)

    def _move(self, real: Function, src: Any, dst: Any, **folders: int | None) -> None:
        source = self._resolve(src, folders.get("src_dir_fd"), follows=False)
        target = self._resolve(dst, folders.get("dst_dir_fd"), follows=False)
        dst = dst if target is None else self._mirror.to_write(target, keeps=False)
        real(src if source is None else self._mirror.to_move(source), dst, **folders)

    def _entries(self, path: Any) -> list[os.DirEntry[str]] | None:
        if not self._mirror.changed or isinstance(path, bytes):
            return None
        folder = self._folders.get(path) if isinstance(path, int) else self._resolve(path or ".")
        return None if folder is None else self._mirror.entries(folder)

    def _scan(self, real: Function, path: Any = None) -> Any:
        entries = self._entries(path)
        return real(path) if entries is None else _Scan(entries, path)

    def _list(self, real: Function, path: Any = None) -> Any:
        entries = self._entries(path)
        return real(path) if entries is None else [entry.name for entry in entries]

    def _native(self, real: Function, *arguments: Any, position: int, writes: bool, **options: Any) -> Any:
        given = arguments[position] if position < len(arguments) else None
        found = None if str(given).startswith((":memory:", "file:")) else self._resolve(given)
        if found is not None:
            keeps = real.__name__ == "connect"
            target = self._mirror.to_write(found, keeps=keeps) if writes else self._mirror.to_read(found)
            arguments = (*arguments[:position], str(target), *arguments[position + 1 :])
        return real(*arguments, **options)

    def _refuse_what_got_past(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python announces each change to a file, also one that is made by `io.FileIO` or from C."""
        is_write = event == "open" and arguments[2] & _WRITING
        if (is_write or event in _CHANGED_PATHS) and not self._is_inside:
            with self._inside(True):
                paths = [self._resolve(arguments[at]) for at in _CHANGED_PATHS.get(event, (0,))]
            # An `opener` goes on to call `os.open`, which is redirected.
            if any(path and not path.is_dir() for path in paths):
                raise PermissionError(f"a verification may not change {arguments[0]!r} in this way")


class _Entry:
    """An `os.DirEntry` with the path that the program expects."""

    def __init__(self, entry: os.DirEntry[str], folder: Any) -> None:
        self._entry = entry
        self.path = entry.name if isinstance(folder, int) else os.path.join(folder or ".", entry.name)  # noqa: PTH118

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Scan(Iterator[_Entry]):
    def __init__(self, entries: list[os.DirEntry[str]], folder: Any) -> None:
        self._entries = (_Entry(entry, folder) for entry in entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def close(self, *_: object) -> None:
        self._entries.close()

    __exit__ = close


def _replace_everywhere(wrappers: dict[int, Function]) -> None:
    """Modules that are loaded already have their own names for these functions."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in ("posix", "nt", "_io"):  # the import system's
            variables = vars(module)
            variables.update(
                {key: wrappers[id(item)] for key, item in variables.items() if id(item) in wrappers}
            )


def redirect_to(folder: Path, exempt: list[Path]) -> Mirror:
    mirror = Mirror(folder / "files", exempt)
    sys.dont_write_bytecode = True
    Redirect(mirror, {}).install()
    return mirror
