"""Makes a session if this torch can be traced. If it cannot, the user's code runs untraced."""

import sys
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec.structs import replace

from gradviz.model import endings
from gradviz.model.trace import TraceData
from gradviz.render.characters import visible

if TYPE_CHECKING:
    from gradviz.session import Session

AnySession: TypeAlias = "Session | Untraced"


def open_session(**options: Any) -> AnySession:
    """Importing the tracer checks that torch has all that it needs. Bad options raise ValueError."""
    try:
        from gradviz.session import Session
    except Exception as lack:
        return Untraced(lack, options.get("cell"), options.get("cell_id"))
    try:
        return Session(**options)
    except ValueError:
        raise
    except Exception as fault:
        return Untraced(fault, options.get("cell"), options.get("cell_id"))


class Untraced:
    """Stands in for a session. Its trace has a fault from the start, and so gives no verdict."""

    ignored = ()

    def __init__(self, cause: Exception, cell: int | None, cell_id: str | None) -> None:
        self.id = uuid.uuid4().hex
        self.on_findings: Callable[[], None] | None = None
        version = str(getattr(sys.modules.get("torch"), "__version__", ""))
        subject = f"torch {version}" if version else "torch"
        self._reason = f"tracing cannot start with {subject} ({type(cause).__name__}: {cause})"
        self._trace = TraceData(
            id=self.id,
            status="running",
            started=time.time(),
            cell=cell,
            cell_id=cell_id,
            torch_version=version,
        )

    def start(self) -> None:
        self._trace = replace(self._trace, fault=self._reason)
        print(visible(f"gradviz: {self._reason}. Your code runs untraced."), file=sys.stderr)

    def resume(self, *, cell: int | None, cell_id: str | None) -> None:
        self._trace = replace(self._trace, status="running", error=None, cell=cell, cell_id=cell_id)

    def finish(self, error: BaseException | None) -> None:
        self._trace = ended(self._trace, error)

    def snapshot(self) -> TraceData:
        return self._trace

    def recorded(self) -> None:
        return None

    def has_lost_parameters(self, variables: object) -> bool:
        return False


def ended(trace: TraceData, error: BaseException | None) -> TraceData:
    """The trace of code that ran untraced, once it has ended in this way."""
    return replace(trace, status=endings.status_after(error), error=endings.describe(error))
