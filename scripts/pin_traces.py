"""Pins the whole trace of every test case, to show that a change of structure changes no result.

    python -m scripts.pin_traces FOLDER            before the change: write the traces
    python -m scripts.pin_traces FOLDER --check    after it: show how they differ

The traces hold numbers that depend on the processor, so they are not kept in the repository.
"""

import argparse
import difflib
import json
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch

from tests.kinds.programs import Case, cases, run

MAX_LINES_SHOWN = 40
_VOLATILE = ("id", "started", "seconds")


def trace_text(case: Case) -> str:
    with tempfile.TemporaryDirectory() as folder:
        data = run(case.code, Path(folder)).trace.to_dict()
    # A field that a later release adds does not count while it is empty.
    kept = {key: value for key, value in data.items() if key not in _VOLATILE and value}
    return json.dumps(kept, indent=1, ensure_ascii=False).replace(folder, "") + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--match", default="", help="only cases whose path matches this regular expression")
    options = parser.parse_args()
    chosen = [case for case in cases() if re.search(options.match, case.path)]
    if options.check:
        chosen = [case for case in chosen if (options.folder / f"{case.name}.json").exists()]
    if not chosen:
        parser.error("no case is chosen, or none has been pinned in that folder")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)])  # its lazy imports are paid for once, before the forks
    options.folder.mkdir(parents=True, exist_ok=True)
    differing = 0
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        for case, text in zip(chosen, pool.imap(trace_text, chosen), strict=True):
            path = options.folder / f"{case.name}.json"
            if not options.check:
                path.write_text(text)
            elif (pinned := path.read_text()) != text:
                differing += 1
                lines = difflib.unified_diff(pinned.splitlines(), text.splitlines(), case.path, lineterm="")
                print(*list(lines)[:MAX_LINES_SHOWN], sep="\n")
    print(f"{differing} of {len(chosen)} traces differ" if options.check else f"pinned {len(chosen)} traces")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
