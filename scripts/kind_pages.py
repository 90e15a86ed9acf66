"""Writes docs/kinds from the rules, each with the real diagnosis of one of the test cases.

The diagnoses are the snapshots that tests/kinds/test_wording.py keeps true. Run it as `make docs`.
"""

import inspect
from pathlib import Path

from gradviz.kinds import KINDS
from tests.kinds.programs import case, declared

FOLDER = Path(__file__).parents[1] / "docs" / "kinds"
SNAPSHOTS = Path(__file__).parents[1] / "tests" / "kinds" / "__snapshots__" / "test_wording"
NOTICE = "<!-- Written by scripts/kind_pages.py from gradviz/kinds. Edit those, then run `make docs`. -->\n"


def page(kind: str) -> str:
    rule = KINDS[kind]
    parts = [f"# {kind}", inspect.getdoc(rule)]
    if rule.error_texts:
        parts += ["## What PyTorch says", "```text\n" + "\n".join(rule.error_texts) + "\n```"]
    for example in declared(kind).EXAMPLES[:1]:
        diagnosis = (SNAPSHOTS / f"test_text[{example}].txt").read_text().strip()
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
    return {FOLDER / "README.md": index()} | {FOLDER / f"{kind}.md": page(kind) for kind in KINDS}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
