"""What a file's path says that it may touch. Imports are held by import-linter."""

import ast
from pathlib import Path

import pytest

import gradviz

PACKAGE = Path(gradviz.__file__).parent


def places(matches, folder=PACKAGE):
    """The files that have a node which matches."""
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in folder.rglob("*.py")
        if any(map(matches, ast.walk(ast.parse(path.read_text()))))
    }


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def writes_a_taint(node):
    return isinstance(node, ast.Attribute) and node.attr == "taint" and isinstance(node.ctx, ast.Store)


def uses_anothers_private_name(node):
    """One of torch's, or that of another part of capture."""
    if isinstance(node, ast.Attribute):
        return is_private(node.attr) and ast.unparse(node.value) not in ("self", "sys")
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [getattr(node, "module", ""), *(each.name for each in node.names)]
        return any(is_private(part) for path in paths for part in path.split("."))
    is_by_name = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
        ("attr", "attrgetter", "methodcaller")
    )
    return is_by_name and any(
        isinstance(each, ast.Constant) and is_private(str(each.value)) for each in node.args
    )


@pytest.mark.parametrize(
    ("matches", "folder", "owner"),
    [
        (writes_a_taint, PACKAGE, "capture/nonfinite/"),
        (uses_anothers_private_name, PACKAGE / "capture", "capture/compat/"),
    ],
)
def test_only_its_owner_does_it(matches, folder, owner):
    found = places(matches, folder)
    assert found
    assert {path for path in found if not path.startswith(owner)} == set()
