"""How fixes are tried: each attempt either gives an edit, or gives up on code that it does not know."""

from collections.abc import Callable
from typing import TypeVar

from gradviz.model.places import Fix, Safety
from gradviz.source.edits import NoEdit, Patch

T = TypeVar("T")
Attempt = Callable[[], Fix]
FAILED = "gradviz failed while working out an edit"
SAME_NUMBERS = "Values and gradients are what the code meant them to be."


def offers(*attempts: Attempt, most: int = 2) -> tuple[Fix, ...]:
    """The attempts that fit the code, in order. A fault in one must not cost the user the diagnosis."""
    found: list[Fix] = []
    for attempt in attempts:
        try:
            if len(found) < most:
                found.append(attempt())
        except NoEdit:
            continue
        except Exception as fault:
            found.append(Fix(title=FAILED, safety="advice", effect=f"{type(fault).__name__}: {fault}"))
    return tuple(found)


def fix(title: str, safety: Safety, effect: str, patch: Patch) -> Fix:
    return Fix(title=title, safety=safety, effect=effect, edits=patch.edits())


def need(found: T | None) -> T:
    if found is None:
        raise NoEdit
    return found


def require(condition: object) -> None:
    if not condition:
        raise NoEdit
