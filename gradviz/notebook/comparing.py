"""Compares two traces for JupyterLab's sidebar, over a comm. What the browser sends is only ever data."""

from typing import Any

from msgspec.structs import replace

from gradviz import comparing
from gradviz.model import storage
from gradviz.model.fingerprints import Fingerprints
from gradviz.model.trace import TraceData, carrying
from gradviz.notebook import kernels

TARGET = "gradviz.compare"
MAX_KEPT = 4
_kept: dict[str, Fingerprints] = {}


def keep(trace: TraceData) -> None:
    """Fingerprints stay out of the notebook, so those of the latest deep traces wait here."""
    if trace.fingerprints is not None:
        _kept[trace.id] = trace.fingerprints
        while len(_kept) > MAX_KEPT:
            del _kept[next(iter(_kept))]


def serve() -> None:
    """The browser calls this, since the kernel may have traced nothing."""
    kernels.serve(TARGET, _opened)


def _opened(comm: Any, _: object) -> None:
    """Each trace comes in pieces, as a server refuses a long message. The labels come last."""
    pieces: dict[str, list[str]] = {"a": [], "b": []}

    def receive(message: dict[str, Any]) -> None:
        data = message["content"]["data"]
        if "labels" not in data:
            pieces[data["run"]].append(data["text"])
            return
        try:
            a, b = (storage.decode("".join(each).encode(errors="replace")) for each in pieces.values())
            a, b = (replace(each, fingerprints=each.fingerprints or _kept.get(each.id)) for each in (a, b))
            comm.send(
                {"trace": storage.to_json_data(carrying(comparing.compare(a, b, tuple(data["labels"]))))}
            )
        except Exception as error:
            comm.send({"problem": str(error)})
        comm.close()

    comm.on_msg(receive)
