"""How fixes are tried: each attempt either gives an edit, or gives up on code that it does not know."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gradviz.model.places import Fix
from gradviz.source.edits import NoEdit, Patch

T = TypeVar("T")
FAILED = "gradviz failed while working out an edit"
SAME_NUMBERS = "Values and gradients are what the code meant them to be."


def guarded(work: Callable[[], tuple[Fix, ...]]) -> tuple[Fix, ...]:
    """A fault in choosing fixes must not cost the user the diagnosis."""
    try:
        return work()
    except Exception as fault:
        return _word_of(fault)


def _word_of(fault: Exception) -> tuple[Fix, ...]:
    if isinstance(fault, NoEdit):
        return ()
    return (Fix(title=FAILED, safety="advice", effect=f"{type(fault).__name__}: {fault}"),)


def offers(*attempts: Callable[[], Fix], most: int = 2) -> tuple[Fix, ...]:
    """The attempts that fit the code, in order, and after them word of any that failed."""
    found: list[Fix] = []
    failed: tuple[Fix, ...] = ()
    for attempt in attempts:
        try:
            if len(found) < most:
                found.append(attempt())
        except Exception as fault:
            failed = failed or _word_of(fault)
    return (*found, *failed)


def safe(patch: Patch, title: str, effect: str = SAME_NUMBERS) -> Fix:
    return Fix(title=title, safety="safe", effect=effect, edits=patch.edits())


def changing(patch: Patch, title: str, effect: str) -> Fix:
    return Fix(title=title, safety="changes-gradients", effect=effect, edits=patch.edits())


def need(found: T | None) -> T:
    if found is None:
        raise NoEdit
    return found


def first_of(found: Iterable[T]) -> T:
    return need(next(iter(found), None))


def require(condition: object) -> None:
    if not condition:
        raise NoEdit
