"""A copy-on-write view of the disk: changes go to a scratch folder, and reads see them."""

import errno
import os
import shutil
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

MAX_LINKS = 40


class Mirror:
    """Takes resolved absolute paths. Those under `exempt` are used as they are.

    Its own use of the disk must not be redirected.
    """

    def __init__(self, root: Path, exempt: Iterable[Path]) -> None:
        self._root = root
        self._exempt = (root.parent, *exempt)
        self._removed: set[Path] = set()
        self.changed: dict[Path, None] = {}
        # Each look at a file asks this of every folder above it.
        self._copy_of = lru_cache(maxsize=4096)(self._find_copy)

    def is_exempt(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._exempt))

    def original(self, path: Path) -> Path:
        """The path that the program knows, for one that has come back to it from the mirror."""
        if not path.is_relative_to(self._root) or path == self._root:
            return path
        drive, *rest = path.relative_to(self._root).parts
        return Path(os.sep if drive == "root" else f"{drive}:{os.sep}", *rest)

    def resolve(self, path: Path, links: int = MAX_LINKS) -> Path:
        """Follows links as they are in this view. The disk would lead from a new link to an old file."""
        found = Path(path.anchor)
        for part in self.original(path).parts[1:]:
            found = found.parent if part == ".." else found / part
            if (link := self.to_read(found)).is_symlink():
                if not links:
                    raise _error(errno.ELOOP, path)
                found = self.resolve(found.parent / link.readlink(), links - 1)
        return self.original(found)

    def to_read(self, path: Path) -> Path:
        copy = self._copy_of(path)
        is_shadowed = os.path.lexists(copy) and not (_is_folder(copy) and _is_folder(path))
        return copy if is_shadowed or self._is_removed(path) else path

    def to_write(self, path: Path, *, keeps: bool) -> Path:
        """The copy to change. If the change `keeps` what is there, that is copied first."""
        copy, source = self._copy_of(path), self.to_read(path)
        if self.to_read(path.parent).is_dir():
            copy.parent.mkdir(parents=True, exist_ok=True)
        if source != copy and _is_folder(source):
            copy.mkdir(exist_ok=True)
        elif source != copy and keeps and os.path.lexists(source):
            shutil.copy2(source, copy, follow_symlinks=False)
        self.changed[path] = None
        return copy

    def to_create(self, path: Path) -> Path:
        if os.path.lexists(self.to_read(path)):
            raise _error(errno.EEXIST, path)
        return self.to_write(path, keeps=False)

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        found = {each.name: each for each in os.scandir(self.to_read(folder))}
        if self._copy_of(folder).is_dir():
            found |= {each.name: each for each in os.scandir(self._copy_of(folder))}
        return [each for name, each in found.items() if os.path.lexists(self.to_read(folder / name))]

    def remove(self, path: Path, *, is_folder: bool) -> None:
        source, copy = self.to_read(path), self._copy_of(path)
        if not os.path.lexists(source):
            raise _error(errno.ENOENT, path)
        if is_folder != _is_folder(source):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.entries(path):
            raise _error(errno.ENOTEMPTY, path)
        if os.path.lexists(copy):
            shutil.rmtree(copy) if is_folder else copy.unlink()
        self._removed.add(path)
        self.changed[path] = None

    def to_move(self, path: Path) -> Path:
        """A whole copy of a file or folder, which then no longer shows at its path."""
        self._copy_whole(path)
        self._removed.add(path)
        return self._copy_of(path)

    def _copy_whole(self, path: Path) -> None:
        source = self.to_read(path)
        if not os.path.lexists(source):
            raise _error(errno.ENOENT, path)
        self.to_write(path, keeps=True)
        for entry in self.entries(path) if _is_folder(source) else ():
            self._copy_whole(path / entry.name)

    def _find_copy(self, path: Path) -> Path:
        if self.is_exempt(path):
            return path
        return self._root.joinpath(path.drive.strip(":\\") or "root", *path.parts[1:])

    def _is_removed(self, path: Path) -> bool:
        return bool(self._removed) and not self._removed.isdisjoint((path, *path.parents))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))
