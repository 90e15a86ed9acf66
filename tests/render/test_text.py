import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wcwidth import wcswidth

from gradviz.model.places import LibraryFrame, Place
from gradviz.model.trace import FailedRule
from gradviz.render.text import render_text
from tests.render.samples import at, finding, overwritten_weight, related, trace, with_text_everywhere


def excerpt(**fields):
    return render_text(trace(finding(**fields))).split("\n\n")[1].splitlines()


def underlined(source_row, mark_row, mark="^"):
    """The characters that a terminal shows above the marks."""
    return "".join(
        character
        for index, character in enumerate(source_row)
        if mark_row[wcswidth(source_row[:index]) :].startswith(mark)
    )


def test_a_whole_diagnosis(snapshot):
    assert render_text(overwritten_weight()) == snapshot


def test_a_clean_trace_is_one_line():
    assert render_text(trace()) == "gradviz: no problems found in 2 steps, 1,200 operations"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"fault": "KeyError: 3"}, "tracing stopped early"),
        ({"unseen_backward_calls": 2}, "not checked: 2 backward calls that ran out of the trace's sight"),
        ({"failed_rules": (FailedRule(kind="graph-cut", fault="KeyError: 3"),)}, "kind `graph-cut`"),
        ({"status": "failed", "error": "ValueError: shape"}, "ValueError: shape"),
        ({"status": "interrupted"}, "interrupted"),
        ({"status": "running"}, "unfinished, nothing found so far"),
        ({"backward_calls": 0}, "no backward pass"),
        ({"ignored": 1}, "1 finding ignored"),
    ],
)
def test_what_was_not_seen_is_not_all_clear(fields, said):
    text = render_text(trace(**fields))
    assert said in text
    assert "no problems" not in text


def test_a_step_is_given_only_where_steps_were_traced():
    assert "seen: 3 times, first in step 0" in render_text(trace(finding(count=3)))
    assert "step" not in render_text(trace(finding(), steps=0, operations=0))


def test_spans_on_one_line_share_it():
    line = "h = cell(x, h)"
    rows = excerpt(
        culprit=at(line, "cell(x, h)"),
        label="born here",
        related=(related(line, "h", "carried", "carried"), related(line, "cell(x, h)", "backward", "again")),
    )
    assert rows == [
        "  Cell 3, line 1    h = cell(x, h)",
        "                        ^^^^^^^^^^ born here",
        "                                   again",
        "                    - carried",
    ]


def test_a_role_stands_in_only_for_a_missing_label():
    carried = related("h = f(h)", "h", "carried", "")
    assert excerpt(culprit=at("h = f(h)", "f"), related=(carried,))[-1].strip() == "- carried"
    assert excerpt(culprit=at("h = f(h)", "h"), label="kept", related=(carried,))[-1].strip() == "^ kept"


def test_a_library_frame_is_named_only_when_the_line_does_not_show_it():
    called, deeper = LibraryFrame("lib.py", 1, "fit"), LibraryFrame("lib.py", 9, "update")
    assert excerpt(culprit=at("fit()", library=(called,)))[-1].strip() == "^^^^^"
    assert excerpt(culprit=at("fit()", library=(called, deeper)))[-1].strip() == "inside `update` (lib.py:9)"


@pytest.mark.parametrize("before", ["損失 = ", "e\u0301 = ", "\ta =\t", "x = " + "f(y) + " * 60])
def test_marks_sit_under_the_span(before):
    source, marks, *_ = rows = excerpt(
        culprit=at(f"{before}重み.log() + {'z' * 200}", "重み.log()"), label="a"
    )
    assert underlined(source, marks) == "重み.log()"
    assert max(map(wcswidth, rows)) <= 110


def test_a_label_with_no_room_goes_below():
    rows = excerpt(culprit=at("a" * 85), label="word " * 30)
    assert rows[1].strip() == "^" * 85
    assert " ".join(rows[2:]).split() == ["word"] * 30


def test_a_long_path_gets_its_own_row():
    path = "/elsewhere/" + "deep/" * 10 + "train.py"
    assert excerpt(culprit=at("go()", file=path, cell=None, line=7)) == [
        f"  {path}:7",
        "      go()",
        "      ^^^^",
    ]


def test_an_unknown_place_keeps_its_label():
    assert excerpt(culprit=Place(), label="made before tracing") == ["  Unknown place    made before tracing"]


def test_colour_adds_nothing_but_colour():
    coloured = render_text(overwritten_weight(), colour=True)
    assert "\x1b[1;31m^^^" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == render_text(overwritten_weight())


def test_control_characters_are_spelled_out():
    text = render_text(with_text_everywhere("a\x1b[2J\x07\x9b\u202e\udc80\x00b"))
    assert r"a\x1b[2J\x07\x9b\u202e\udc80\x00b" in text
    assert text.replace("\n", "").isprintable()


@settings(derandomize=True, deadline=None)
@given(st.text(max_size=300), st.none() | st.integers(-5, 400), st.none() | st.integers(-5, 400))
def test_any_span_on_any_line_is_marked(source, column, end):
    text = render_text(trace(finding(culprit=Place(source=source, column=column, end_column=end), label="L")))
    assert ("^" if source.strip() else "L") in text
