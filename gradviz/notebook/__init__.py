"""The `gradtrace` magics, the cell's output and its live stream."""


def trace_next_cell(deep: bool = False) -> None:
    """Trace the next cell as if it began with `%%gradtrace`. JupyterLab's buttons call this."""
    from gradviz.notebook import extension, syntax

    extension.current_tracer().armed = syntax.Options(deep=deep)


def trace_every_cell(on: bool) -> None:
    """`%gradtrace on` or `off`, without their message. The sidebar's switch calls this."""
    from gradviz.notebook import extension, syntax

    tracer = extension.current_tracer()
    if on != bool(tracer.watch):
        tracer.watch_with(syntax.Options() if on else None)


def reload_modules(names: list[str]) -> None:
    """JupyterLab's Apply and run calls this."""
    from gradviz.notebook.rerun import modules

    modules.reload(names)


def resend_result(trace_id: str) -> bool:
    """Whether this kernel showed the trace. A reopened notebook asks, if it was saved in mid-run."""
    from gradviz.notebook import output

    return output.resend(trace_id)


def traces_every_cell() -> bool:
    from IPython.core.getipython import get_ipython

    from gradviz.notebook import extension

    tracer = extension.tracer_of(get_ipython())
    return bool(tracer and tracer.watch)
