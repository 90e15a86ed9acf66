"""Matches the names of two runs, whose models may be in other variables or inside wrappers."""

import re
from collections.abc import Iterable

from gradviz.model.trace import TraceData

MAX_NAMES = 8
_ROOT = re.compile(r"[^.\[]*")
_WRAPPERS = re.compile(r"\.(_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b")


class Names:
    """Gives a path of this trace the form that the other's has too."""

    def __init__(self, renamed: dict[str, str]) -> None:
        self._renamed = renamed

    def __call__(self, path: str | None) -> str | None:
        if path is None:
            return None
        root = root_of(path)
        return self._renamed.get(root, root) + _WRAPPERS.sub("", path[len(root) :])


def root_of(path: str) -> str:
    return _ROOT.match(path)[0]  # type: ignore[index]


def matching(a: TraceData, b: TraceData) -> tuple[Names, Names]:
    """Variables that only one run has are paired in the order in which they were first used."""
    ours, theirs = _roots(a), _roots(b)
    only_a, only_b = (
        [root for root in ours if root not in theirs],
        [root for root in theirs if root not in ours],
    )
    return Names({}), Names(dict(zip(only_b, only_a, strict=False)))


def _roots(trace: TraceData) -> dict[str, None]:
    paths: Iterable[str] = (layer.name for layer in trace.history.layers)
    if trace.setup is not None:
        paths = (*paths, *(name for part in trace.setup.parts for name in part.names))
    return dict.fromkeys(map(root_of, paths))
