"""Faults that are born inside an installed package."""

import sys

import pytest

import gradviz
from gradviz.source import packages
from tests.kinds.marked import diagnosed, quiet, source

LIBRARY = """\
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Learner(torch.nn.Module):
    def __init__(self, whiten=False, **options):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)
        self.whiten, self.options = whiten, options

    def forward(self, features, labels):
        hidden = checkpoint(self.body, features, **self.options) if self.options else self.body(features)
        scores = self.head(hidden)
        if self.whiten:
            spread = scores.std(0)
            scores = scores / spread
        total = F.cross_entropy(scores, labels, reduction="sum")
        return total / (labels != -100).sum()

    def fit(self, features, labels):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        for _ in range(5):
            optimizer.zero_grad()
            self(features, labels).backward()
            optimizer.step()
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    (info := folder / "tiny_learn-1.4.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tiny-learn\nVersion: 1.4\n")
    (info / "top_level.txt").write_text("tinylearn\n")
    (folder / "tinylearn.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    packages._distributions.cache_clear()
    yield
    sys.modules.pop("tinylearn")


def fitting(options="", rows=8, label=1):
    return source(f"""
        from tinylearn import Learner
        learner = Learner({options})
        data, answers = torch.randn({rows}, 4), torch.full(({rows},), {label})
        learner.fit(data, answers)  # culprit""")


def test_healthy(tmp_path):
    quiet(fitting("whiten=True"), tmp_path)


def test_the_librarys_line_its_names_and_the_setting_are_shown(tmp_path):
    finding = diagnosed(fitting("whiten=True", rows=1), tmp_path, "nonfinite", is_edited=False)
    inside = finding.culprit.inside
    assert (inside.package, inside.version, inside.file, inside.line) == (
        "tiny-learn",
        "1.4",
        "tinylearn.py",
        16,
    )
    assert (inside.function, inside.source[inside.column : inside.end_column]) == (
        "Learner.forward",
        "scores.std(0)",
    )
    assert finding.culprit.module == "learner"
    assert finding.title.startswith("`scores.std(0)` made NaN")
    assert finding.names[:2] == ("spread", "scores")
    assert [each.source.strip() for each in finding.related if each.role == "set"] == [
        "learner = Learner(whiten=True)"
    ]
    assert "correction" not in " ".join(finding.help)


def test_the_text_has_both_places(tmp_path):
    diagnosed(fitting("whiten=True", rows=1), tmp_path, "nonfinite")
    text = " ".join(str(gradviz.last()).split())
    assert "inside `Learner.forward` (tiny-learn 1.4, tinylearn.py:16): spread = scores.std(0) ^^^" in text


def test_labels_that_are_all_ignored(tmp_path):
    finding = diagnosed(fitting(label=-100), tmp_path, "nonfinite", is_edited=False)
    assert "every label in this batch is -100" in finding.title
    assert "answers" in finding.names


def test_a_reentrant_checkpoint_is_mended_where_it_was_chosen(tmp_path):
    finding = diagnosed(fitting("use_reentrant=True"), tmp_path, "graph-cut", is_edited=True)
    assert "none of its inputs requires grad" in finding.title
