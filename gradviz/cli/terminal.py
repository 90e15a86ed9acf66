"""Writes for people: colour and width follow the stream."""

import os
from contextlib import suppress
from typing import TextIO

from gradviz.model.findings import Finding
from gradviz.model.trace import TraceData
from gradviz.render.characters import visible
from gradviz.render.text import WIDTH, render_headline, render_text


def wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")


def diagnosis_for(stream: TextIO, trace: TraceData) -> str:
    width = WIDTH
    with suppress(OSError):
        width = min(os.get_terminal_size(stream.fileno()).columns or WIDTH, WIDTH)
    return render_text(trace, colour=wants_colour(stream), width=width)


def say(stream: TextIO, message: str, about: Finding | None = None) -> None:
    """One line in one write, so that ranks do not interleave. A closed stream is no reason to fail."""
    with suppress(OSError, ValueError):
        headline = render_headline(about, colour=wants_colour(stream)) if about else ""
        stream.write(f"gradviz: {visible(message)}{headline}\n")
        stream.flush()


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
