"""The workbench as an ipywidget."""

from collections.abc import Callable

import anywidget
import traitlets

from gradviz.model.storage import to_json_data
from gradviz.model.trace import TraceData, for_views
from gradviz.notebook.stream import Stream
from gradviz.render import bundles

VIEWS = ("findings", "graph", "versions", "nonfinite", "gradients", "memory")
_NOTHING_SELECTED = {"finding": None, "node": None, "view": "findings"}


class _Assets(anywidget.AnyWidget):
    """Carries the workbench's code once per kernel; an `_esm` is sent again for every widget."""

    _esm = "export default {}"
    source = traitlets.Unicode().tag(sync=True)


_assets: _Assets | None = None


def _shared_assets() -> _Assets:
    global _assets
    if _assets is None or _assets.comm is None:
        _assets = _Assets(source=bundles.read(bundles.WORKBENCH))
    return _assets


class TraceWidget(anywidget.AnyWidget):
    """Every view of one trace.

    `selection` is `{"finding": id or None, "node": id or None, "view": name}`, and syncs both ways.
    """

    _esm = traitlets.Unicode().tag(sync=True)
    assets = traitlets.Unicode().tag(sync=True)
    trace = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict(_NOTHING_SELECTED).tag(sync=True)

    def __init__(self, snapshot: Callable[[], TraceData]) -> None:
        self._stream: Stream | None = None
        first = for_views(snapshot())
        super().__init__(
            _esm=bundles.read(bundles.WIDGET_LOADER),
            assets=f"IPY_MODEL_{_shared_assets().model_id}",
            trace=to_json_data(first),
        )
        if first.status == "running":
            self._stream = Stream(lambda: for_views(snapshot()), self.send, self._keep)

    def __repr__(self) -> str:
        """That of ipywidgets would spell out the whole trace."""
        return "<gradviz widget>"

    def end_stream(self) -> None:
        if self._stream is not None:
            self._stream.end()

    def _keep(self, final: TraceData) -> None:
        self.trace = to_json_data(final)
        self._stream = None

    @traitlets.validate("selection")
    def _complete_selection(self, proposal: dict[str, dict[str, object]]) -> dict[str, object]:
        selection = _NOTHING_SELECTED | proposal["value"]
        if selection["view"] not in VIEWS:
            raise traitlets.TraitError(
                f"the view must be one of {', '.join(VIEWS)}, not {selection['view']!r}"
            )
        return selection
