"""`gradviz report`: a saved trace in one of its forms, on standard output."""

import sys
from pathlib import Path

from gradviz.cli import terminal
from gradviz.cli.status import CommandError
from gradviz.model import storage
from gradviz.ranks import folders
from gradviz.render.exports import EXPORTS


def report(path: Path, form: str) -> int:
    trace = folders.load_file_or_folder(path)
    if form == "text":
        print(terminal.diagnosis_for(sys.stdout, trace), flush=True)
        return 0
    try:
        content = storage.encode(trace) if form == "json" else EXPORTS[form](trace).encode()
    except (RuntimeError, ValueError) as error:
        raise CommandError(str(error)) from None
    sys.stdout.buffer.write(content.rstrip(b"\n") + b"\n")  # UTF-8, whatever the locale says
    sys.stdout.flush()
    return 0
