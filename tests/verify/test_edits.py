import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gradviz.model.places import Edit
from gradviz.verify.edits import CannotApply, apply_edits, edited_files
from tests.verify.programs import fix_of

TEXT = "a = 1\nb = 2\nc = 3\n"


def test_edits_count_lines_of_the_original():
    fix = fix_of(TEXT, ("a = 1", "a = 0\nz = 9"), ("c = 3\n", ""), cell=2)
    assert apply_edits(TEXT, fix.edits) == "a = 0\nz = 9\nb = 2\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a = 1\r\nb = 2\r\nc = 3\r\n", "a = 1\r\nb = 2\r\nc = 4\r\nd = 5\r\n"),
        ("a = 1\nb = 2\rc = 3", "a = 1\nb = 2\rc = 4\rd = 5"),
        ("a = 1\nb = 2\nc = 3", "a = 1\nb = 2\nc = 4\nd = 5"),
        ("a = 1 # \f\nb = 2\nc = 3\n", "a = 1 # \f\nb = 2\nc = 4\nd = 5\n"),
    ],
)
def test_line_endings_are_kept(text, expected):
    assert apply_edits(text, fix_of(TEXT, ("c = 3", "c = 4\nd = 5")).edits) == expected


def test_each_line_of_a_long_edit_keeps_its_own_ending():
    edit = replace(fix_of(TEXT, ("1", "1")).edits[0], stop=4, original=TEXT, text=TEXT.replace(" =", " +="))
    assert apply_edits("a = 1\r\nb = 2\rc = 3\n", [edit]) == "a += 1\r\nb += 2\rc += 3\n"


@settings(derandomize=True, deadline=None)
@given(
    *[st.lists(st.text("ab é", max_size=4), min_size=1, max_size=4)] * 2,
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_lines_can_replace_any_others(old, new, newline):
    def text(lines, ending):
        return "".join(line + ending for line in lines)

    where = {"file": None, "cell": 1, "cell_id": None, "start": 2, "stop": 2 + len(old)}
    edit = Edit(**where, original=text(old, "\n"), text=text(new, "\n"))
    assert apply_edits(text(["a", *old, "b"], newline), [edit]) == text(["a", *new, "b"], newline)


@pytest.mark.parametrize(
    ("text", "reason"),
    [("a = 1\nb = 7\n", "is now `b = 7`"), ("a = 1\n", "is gone"), ("a = 1\n  b = 2\n", "spacing")],
)
def test_changed_source_is_refused_with_the_reason(text, reason):
    with pytest.raises(
        CannotApply, match=f"Cell 2 has changed since the trace: line 2 was `b = 2`.*{reason}"
    ):
        apply_edits(text, fix_of(TEXT, ("2", "5"), cell=2).edits)


def test_a_change_elsewhere_in_the_text_is_refused():
    edit = replace(fix_of(TEXT, ("3", "5")).edits[0], digest=hashlib.sha256(TEXT.encode()).hexdigest())
    assert apply_edits(TEXT.replace("\n", "\r\n").rstrip(), [edit]).endswith("c = 5")
    with pytest.raises(CannotApply, match="outside the lines to be edited"):
        apply_edits(TEXT.replace("1", "0"), [edit])


def test_edits_that_cannot_be_checked_or_that_overlap_are_refused():
    (edit,) = fix_of(TEXT, ("3", "5")).edits
    with pytest.raises(CannotApply, match="does not say what it replaces"):
        apply_edits(TEXT, [replace(edit, original="")])
    with pytest.raises(CannotApply, match="overlap"):
        apply_edits(TEXT, [edit, edit])


def test_files_are_read_in_their_encoding_and_not_written(tmp_path):
    path, text = tmp_path / "old.py", "# coding: latin-1\nname = 'é'\n"
    path.write_text(text, encoding="latin-1")
    fix = fix_of(text, ("name", "word"), file=path)
    assert edited_files(fix) == {path: "# coding: latin-1\nword = 'é'\n"}
    assert path.read_text(encoding="latin-1") == text
    path.unlink()
    with pytest.raises(CannotApply, match="cannot be read"):
        edited_files(fix)
