"""Waits for the program to import a module itself."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterImport:
    """Calls `action` once the module `name` has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def watch(self) -> None:
        if self._name in sys.modules:
            self._action()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or (loader := spec.loader) is None:
            return spec

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            loader.exec_module(module)
            if self in sys.meta_path:
                self.cancel()
                self._action()

        vars(loader)["exec_module"] = exec_module
        return spec
