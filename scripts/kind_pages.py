"""Writes docs/kinds from the rules, each with the real diagnosis of one of the test cases.

Run it as `make docs`.
"""

import inspect
import tempfile
from pathlib import Path

import torch

from gradviz.kinds import KINDS
from tests.kinds.programs import case, declared, findings_text, run

FOLDER = Path(__file__).parents[1] / "docs" / "kinds"
NOTICE = "<!-- Written by scripts/kind_pages.py from gradviz/kinds. Edit those, then run `make docs`. -->\n"


def page(kind: str) -> str:
    rule = KINDS[kind]
    parts = [f"# {kind}", inspect.getdoc(rule)]
    if rule.error_texts:
        parts += ["## What PyTorch says", "```text\n" + "\n".join(rule.error_texts) + "\n```"]
    for example in declared(kind).EXAMPLES[:1]:
        with tempfile.TemporaryDirectory() as folder:
            diagnosis = findings_text(
                run(case(example).code, Path(folder), **case(example).options), folder
            ).strip()
        link = f"[{example}.py](../../tests/cases/{case(example).path})"
        parts += ["## What gradviz says", f"For {link}:", f"```text\n{diagnosis}\n```"]
    return NOTICE + "\n\n".join(parts) + "\n"


def index() -> str:
    rows = ["| Kind | Fault | PyTorch's message |", "|---|---|---|"]
    for kind, rule in KINDS.items():
        messages = "<br>".join(f'"{text}"' for text in rule.error_texts) or "None"
        rows.append(f"| [{kind}]({kind}.md) | {inspect.getdoc(rule).splitlines()[0]} | {messages} |")
    return NOTICE + "# Kinds of fault\n\n" + "\n".join(rows) + "\n"


def pages() -> dict[Path, str]:
    torch.set_num_threads(1)  # sums depend on how they are split
    return {FOLDER / "README.md": index()} | {FOLDER / f"{kind}.md": page(kind) for kind in KINDS}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
