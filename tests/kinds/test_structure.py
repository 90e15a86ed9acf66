"""What keeps kinds easy to add: a test for each, one table of operators, and no torch."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gradviz
from gradviz.kinds import KINDS
from gradviz.model.operators import Trait
from gradviz.operators import table

PACKAGE = Path(gradviz.__file__).parent
RULE_TESTS = Path(__file__).parent / "rules"
OPERATOR_NAMES = {name for names in table.FAMILIES.values() for name in names.split()}
_NODE_NAME = re.compile(r"\w+Backward\d*|(torch::autograd::)?(AccumulateGrad|CopySlices)")
_TESTS = {"startswith", "endswith", "get", "isdisjoint", "calls_in", "calls_of", "calls_near"}


@pytest.mark.parametrize("kind", KINDS)
def test_every_rule_is_tested_on_hand_built_facts(kind):
    tree = ast.parse((RULE_TESTS / f"test_{kind.replace('-', '_')}.py").read_text())
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args]
    assert ("hear", KINDS[kind].__name__) in {(ast.unparse(c.func), ast.unparse(c.args[0])) for c in calls}


def test_those_tests_need_no_torch():
    code = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(['-q', sys.argv[1]]))"
    done = subprocess.run([sys.executable, "-c", code, RULE_TESTS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_every_folder_and_file_is_the_kind_of_its_name():
    names = {path.stem for path in (PACKAGE / "kinds").iterdir() if not path.name.startswith("_")}
    assert names - {"base"} == {kind.replace("-", "_") for kind in KINDS}


def compares_a_name(node):
    """Whether this tests an operator's name, or tests anything for that of an operator or a backward node."""
    if isinstance(node, ast.Match):
        parts = [*ast.walk(node.subject), *(each for case in node.cases for each in ast.walk(case.pattern))]
    elif isinstance(node, ast.Compare | ast.Subscript) or _function(node) in _TESTS:
        parts = list(ast.walk(node))
    else:
        return False
    texts = {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}
    attributes = {ast.unparse(part) for part in parts if isinstance(part, ast.Attribute)}
    reads_source = any(_function(part) in ("called", "calls_in", "calls_of", "calls_near") for part in parts)
    return (
        any(each.endswith(".family") for each in attributes)
        or (any(re.search(r"\bop\.name$", each) for each in attributes) and any(map(str.isalpha, texts)))
        or any(map(_NODE_NAME.fullmatch, texts))
        or (reads_source and not texts.isdisjoint(OPERATOR_NAMES))
    )


def _function(node):
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None


def test_operators_are_known_by_name_only_in_their_table():
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] != "operators"
        for node in ast.walk(ast.parse(path.read_text()))
        if compares_a_name(node)
    ]
    assert found == []


@pytest.mark.parametrize(
    "code",
    [
        "value.op.family == 'log'",
        "value.op.family in LOGS",
        "'embedding' in write.op.name",
        "op.family.startswith('clamp')",
        "FIXES[op.family]",
        "node.name in ('MulBackward0', 'AddBackward0')",
        "called(span) == 'sum'",
        "calls_in(block, 'zeros')",
        "match op.name:\n    case 'log': pass",
    ],
)
def test_that_check_knows_the_ways_to_compare(code):
    assert any(map(compares_a_name, ast.walk(ast.parse(code))))


def test_every_trait_is_given_to_something():
    assert set(Trait) - set(table.FAMILIES) == {Trait.CUSTOM}
