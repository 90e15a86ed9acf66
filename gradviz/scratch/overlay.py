"""Lets a scratch process import edited files while those on disk stay as they are."""

import io
import linecache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType


class Overlay:
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files
        self._names = {Path(each).name for each in files}
        self.unused = set(files)

    def install(self) -> None:
        from_disk = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            return self.code_of(loader.path) or from_disk(loader, fullname)

        # On the class, so that it also holds for the loaders of editable installs.
        setattr(SourceFileLoader, "get_code", get_code)  # noqa: B010

    def code_of(self, filename: str) -> CodeType | None:
        """The edited file's code, or None if the fix leaves this file alone."""
        given = Path(filename)
        # Every import comes by here, and resolving a path is slow in the scratch process's view of the disk.
        if given.name not in self._names and not (self._files and given.is_symlink()):
            return None
        path = str(given.resolve())
        text = self._files.get(path)
        if text is None:
            return None
        self.unused.discard(path)
        # With no time of modification, linecache never goes back to the disk.
        linecache.cache[filename] = len(text), None, io.StringIO(text, newline=None).readlines(), filename
        return compile(text, filename, "exec", dont_inherit=True)
