"""One folder or file per kind of fault: facts in, findings out. A new one is found by itself."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator

from gradviz.kinds.base import Rule


def _rules() -> Iterator[type[Rule]]:
    for kind in pkgutil.iter_modules(__path__, f"{__name__}."):
        module = importlib.import_module(f"{kind.name}.rule" if kind.ispkg else kind.name)
        for _, item in inspect.getmembers(module, inspect.isclass):
            if issubclass(item, Rule) and not inspect.isabstract(item):
                yield item


KINDS = {rule.kind: rule for rule in sorted(_rules(), key=lambda rule: (rule.order, rule.kind))}
"""In the order in which they hear a fact."""
