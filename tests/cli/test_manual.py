"""The examples in docs/command-line.md."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from gradviz.cli.main import parse
from tests.cli.commands import ENVIRONMENT, PATIENCE

PAGE = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_the_first_example_goes_from_failure_to_fix(tmp_path):
    (tmp_path / "train.py").write_text(blocks("python")[0])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    statuses = [
        subprocess.run(
            line, shell=True, cwd=tmp_path, env=ENVIRONMENT | {"PATH": path}, timeout=PATIENCE
        ).returncode
        for line in blocks("sh")[0].splitlines()
    ]
    assert statuses == [1, 0, 0, 0, 0]
    assert "inplace-modified" in (tmp_path / "run.html").read_text()


def test_the_other_examples_are_commands_that_exist():
    commands = re.findall(r"\bgradviz ([^>#\n]+)", "".join(blocks("sh")[1:]))
    assert {parse(shlex.split(words)).command for words in commands} == {"run", "report", "fix"}
