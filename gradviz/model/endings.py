"""What the exception with which code has ended means for its trace."""

import traceback

from gradviz.model.trace import Status

MAX_ERROR = 2_000


def status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return "finished"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def describe(error: BaseException | None) -> str | None:
    if error is None or status_after(error) == "finished":
        return None
    return "".join(traceback.format_exception_only(error)).strip()[:MAX_ERROR]
