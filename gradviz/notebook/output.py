"""A traced cell's output: one display in four forms, or plain text where nothing richer can show."""

import os
import sys
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from gradviz.model.trace import TraceData
from gradviz.notebook import comparing, kernels, offers, verifying
from gradviz.notebook.faults import contained
from gradviz.notebook.rerun import serving
from gradviz.notebook.saved_output import saved_forms
from gradviz.render import bundles
from gradviz.render.text import render_text
from gradviz.verify.origin import Origin

if TYPE_CHECKING:
    from gradviz.notebook.widget import TraceWidget

Bundle = tuple[dict[str, object], dict[str, object]]
"""An output in each of its MIME types, and their metadata."""

_widget_of_cell: dict[str, "TraceWidget"] = {}
_widget_of_trace: dict[str, "weakref.ref[TraceWidget]"] = {}


class CellOutput:
    """Shown by `open`, which is optional, and brought to its final state by `close`."""

    def __init__(
        self, shell: InteractiveShell, snapshot: Callable[[], TraceData], origin: Origin | None
    ) -> None:
        self._shell = shell
        self._origin = origin
        self._snapshot = snapshot
        self._display_id = uuid.uuid4().hex
        self._widget: TraceWidget | None = None
        self._is_displayed = False
        self.is_open = False

    def open(self) -> None:
        if self.is_open:
            return
        self.is_open = True
        if _can_display(self._shell):
            with contained("there is no live view; the trace will be printed"):
                trace = self._snapshot()
                # A batch run would save the widget's megabyte of code, and need the network to draw it.
                if kernels.has_audience(self._shell):
                    self._widget = _new_widget(self._snapshot)
                    _retire_previous(trace.cell_id, self._widget)
                self._publish(trace, update=False)
                self._is_displayed = True

    def close(self) -> None:
        with contained("the Verify button will not work; `gradviz.last().verify()` may"):
            _offer(self._shell, self._snapshot(), self._origin)
        was_open = self.is_open
        self.open()
        if self._is_displayed:
            with contained("the view cannot be updated; the trace is printed instead"):
                if self._widget is not None:
                    self._widget.end_stream()
                if was_open:
                    self._publish(self._snapshot(), update=True)
                return
        print(render_text(self._snapshot(), colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))

    def _publish(self, trace: TraceData, *, update: bool) -> None:
        forms, metadata = _bundle(trace, self._widget)
        display(forms, metadata=metadata, raw=True, display_id=self._display_id, update=update)


def rich_display(snapshot: Callable[[], TraceData], origin: Origin | None) -> Bundle:
    """The MIME bundle of a trace that is displayed as a value."""
    trace, shell = snapshot(), get_ipython()
    _offer(shell, trace, origin)
    is_live = _can_display(shell) and kernels.has_audience(shell)
    return _bundle(trace, _new_widget(snapshot) if is_live else None)


def resend(trace_id: str) -> bool:
    """Publishes a result again, for a page that was not there to see it. False if it was never shown here."""
    known = _widget_of_trace.get(trace_id)
    if known and (widget := known()) and widget.trace["status"] != "running":
        forms = saved_forms(msgspec.convert(widget.trace, TraceData))
        display(forms, raw=True, display_id=trace_id, update=True)
    return known is not None


def _offer(shell: InteractiveShell | None, trace: TraceData, origin: Origin | None) -> None:
    """Lets JupyterLab's buttons ask about this trace's fixes, and compare it with another."""
    comparing.keep(trace)
    if origin is None or getattr(shell, "kernel", None) is None or not any(f.fixes for f in trace.findings):
        return
    for server in (verifying, serving):
        kernels.serve(server.TARGET, server.opened)
    offers.add(trace, origin)


def _can_display(shell: InteractiveShell | None) -> bool:
    return getattr(shell, "kernel", None) is not None and bundles.are_built()


def _new_widget(snapshot: Callable[[], TraceData]) -> "TraceWidget":
    from gradviz.notebook.widget import TraceWidget

    widget = TraceWidget(snapshot)
    _widget_of_trace[widget.trace["id"]] = weakref.ref(widget)
    return widget


def _bundle(trace: TraceData, widget: "TraceWidget | None") -> Bundle:
    """The widget's own metadata names the manager that Colab has to draw it with."""
    view, metadata = (widget and widget._repr_mimebundle_()) or ({}, {})
    return view | saved_forms(trace), metadata


def _retire_previous(cell_id: str | None, widget: "TraceWidget") -> None:
    """ipywidgets keeps each widget until it is closed, and a cell is run again many times."""
    if cell_id is None:
        return
    if previous := _widget_of_cell.get(cell_id):
        previous.layout.close()
        previous.close()
    _widget_of_cell[cell_id] = widget
