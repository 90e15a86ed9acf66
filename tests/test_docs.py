"""The manual's examples run, its generated pages are current, and its links lead somewhere."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import kind_pages
from tests.kinds import facts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_CELL = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)

# What the pages mean by "your own code": a training run that works, and the trace of one that did not.
PREAMBLE = """
%load_ext gradviz
import gradviz, ipywidgets, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train():
    model(torch.ones(2)).sum().backward()
"""
FAILURE = """%%gradtrace
state = torch.ones(2)
for _ in range(8):
    state = model(state).tanh()
    optimizer.zero_grad()
    state.sum().backward()
    optimizer.step()
"""
SHELL = """
import json, os, sys, torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

torch.optim.SGD([torch.ones(1)])  # imports what every page would
for folder, cells in json.load(sys.stdin).items():
    if os.fork():
        os.wait()
        continue
    os.chdir(folder)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    results = []
    for cell in cells:
        with capture_output() as output:
            ran = shell.run_cell(cell, store_history=True)
        shown = "".join(each.data.get("text/plain", "") for each in output.outputs)
        results.append([ran.success, output.stdout + shown])
    with open("results.json", "w") as file:
        json.dump(results, file)
    os._exit(0)
"""


def cells_of(page):
    return _CELL.findall(page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def plain(text):
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", text).split())


EXAMPLES = [page for page in PAGES if cells_of(page)]


def notebook_of(page):
    magic = "%%gradtrace\n" if page.name == "command-line.md" else ""  # its example is a failing script
    return [(PREAMBLE, ""), (FAILURE, ""), *((magic + code, shown) for code, shown in cells_of(page))]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Where each page's examples have run, in a shell and a process of their own."""
    made = {page: tmp_path_factory.mktemp(page.stem) for page in EXAMPLES}
    given = json.dumps({str(made[page]): [code for code, _ in notebook_of(page)] for page in EXAMPLES})
    ran = subprocess.run([sys.executable, "-c", SHELL], input=given, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return made


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_examples_run_and_say_what_the_page_shows(page, folders):
    results = json.loads((folders[page] / "results.json").read_text())
    for (code, expected), (succeeded, output) in zip(notebook_of(page), results, strict=True):
        assert plain(expected) in plain(output), code
        assert succeeded or "error[" in plain(output), output


def test_the_example_rule_passes_the_example_test():
    page = ROOT / "docs" / "adding-a-rule.md"
    (rule, _), test = cells_of(page)[0], re.search(r"```py\n(.*?)```", page.read_text(), re.DOTALL)[1]
    exec(rule + test, dict(vars(facts)))


def test_kind_pages_are_current():
    stale = [path.name for path, text in kind_pages.pages().items() if path.read_text() != text]
    assert stale == [], "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
