"""Reading the source costs no more for the lines that a call does not touch, and never recurses deeply."""

import sys

import pytest

from gradviz.kinds.stale_gradient.rule import StaleGradient
from gradviz.model.records import Frame
from gradviz.source import flow, names, places, search
from gradviz.source.edits import Patch
from gradviz.source.syntax import innermost, position
from tests.kinds.facts import Script, hear, sgd


def calls_made(work):
    """Counted and not timed, so that a busy machine changes nothing."""
    events = []
    sys.setprofile(lambda *event: events.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(events)


def look_around(site):
    span, patch = innermost(site), Patch()
    places.of_site(site), flow.feeds(site, site, span.arguments[0]), names.definition(span.arguments[0])
    search.calls_of("g", span.document), list(names.bindings("y", [span.document]))
    patch.append(span, ".detach()")
    return patch.edits()


def test_a_second_look_costs_the_same_however_long_the_script():
    counts = []
    for lines in (200, 3200):
        script = Script("".join(f"v{n % 9} = f({n})\n" for n in range(lines)) + "y = g(v1)\nz = g(y)\n")
        first, second = script.site("g(v1)"), script.site("g(y)")
        look_around(first)
        counts.append(calls_made(lambda: look_around(second)))  # noqa: B023
        assert look_around(second)[0].start == lines + 2
    assert counts[1] < 1.1 * counts[0]


def test_positions_in_long_code_are_python_s_own():
    code = compile("x = f(1)\n" * 300, "script.py", "exec")
    expected = [*code.co_positions(), (None,) * 4]
    assert [position(Frame(code, 2 * index, None)) for index in range(len(expected))] == expected


@pytest.mark.parametrize("joint", [" +\n", " if a else\n"])
def test_a_very_deep_expression_is_no_fault(joint):
    script, optimizer = Script(f"y = ({joint.join(['a'] * 600)}{joint}w.sum())\ny.backward()\ns()"), sgd()
    weight = script.parameter("w", optimizer)
    backward = script.backward("y.backward()", script.call("sum", "w.sum()", weight))
    assert innermost(script.site("w.sum()")).statement.text.startswith("y = (a")
    assert len(hear(StaleGradient, [backward, script.update("s()", optimizer, weight, reused_from=0)])) == 1
