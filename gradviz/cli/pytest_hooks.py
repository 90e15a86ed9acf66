"""Traces each test under `pytest --gradviz`."""

from collections.abc import Generator

import pytest

from gradviz import api
from gradviz.cli.status import is_failing
from gradviz.model.trace import TraceData
from gradviz.opening import open_session
from gradviz.render.text import render_text

_TRACE = pytest.StashKey[TraceData]()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    session = open_session(deep=item.config.getoption("gradviz_deep"))
    try:
        with api.Tracing(session.snapshot, session.start, session.finish, None, session.recorded):
            return (yield)
    finally:
        if (trace := session.snapshot()).findings or is_failing(trace):
            item.stash[_TRACE] = trace


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A test that failed, was skipped or is marked xfail keeps its own outcome."""
    report = yield
    trace = item.stash.get(_TRACE, None)
    if trace is None or report.when != "call":
        return report
    del item.stash[_TRACE]
    diagnosis = render_text(trace)
    if is_failing(trace) and report.passed and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", diagnosis
    else:
        report.sections.append(("gradviz", diagnosis))
    return report
