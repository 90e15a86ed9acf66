"""`gradviz report` and `gradviz compare`: saved traces in one of their forms, on standard output."""

import sys
from pathlib import Path

from gradviz import comparing
from gradviz.cli import terminal
from gradviz.cli.status import CommandError
from gradviz.model import storage
from gradviz.model.trace import TraceData, carrying
from gradviz.ranks import folders
from gradviz.render.exports import EXPORTS


def report(path: Path, form: str) -> int:
    trace = folders.load_file_or_folder(path)
    return _show(trace, trace, form)


def compare(a: Path, b: Path, form: str) -> int:
    traces = folders.load_file_or_folder(a), folders.load_file_or_folder(b)
    try:
        found = comparing.compare(*traces, labels=(str(a), str(b)))
    except ValueError as error:
        raise CommandError(str(error)) from None
    return _show(carrying(found), found, form)


def _show(trace: TraceData, data: object, form: str) -> int:
    if form == "text":
        print(terminal.diagnosis_for(sys.stdout, trace), flush=True)
        return 0
    try:
        content = storage.encode(data) if form == "json" else EXPORTS[form](trace).encode()
    except (RuntimeError, ValueError) as error:
        raise CommandError(str(error)) from None
    sys.stdout.buffer.write(content.rstrip(b"\n") + b"\n")  # UTF-8, whatever the locale says
    sys.stdout.flush()
    return 0
