"""Serves JupyterLab's Apply button over a comm. The cells that the browser sends are read, and never run."""

from typing import Any

import msgspec
from IPython.core.getipython import get_ipython

from gradviz.notebook import history, offers
from gradviz.notebook.faults import contained
from gradviz.notebook.rerun.shown import Shown

TARGET = "gradviz.rerun"


class _Question(offers.Choice):
    cells: list[Shown]


def opened(comm: Any, message: dict[str, Any]) -> None:
    """Answers with the plan, or closes without one."""
    from gradviz.capture.contents import survey
    from gradviz.notebook.rerun.plan import plan_for

    try:
        question = msgspec.convert(message["content"]["data"], _Question)
        finding, fix, origin = offers.chosen(question)
    except (LookupError, msgspec.ValidationError):
        comm.close()
        return
    shell = get_ipython()
    with contained("the cells to run again cannot be worked out"):
        live, traced = (
            survey(shell.user_ns if shell else {}, with_values=True),
            origin(finding, fix).cells[-1],
        )
        comm.send(msgspec.to_builtins(plan_for(finding, fix, question.cells, history.so_far(), traced, live)))
    comm.close()
