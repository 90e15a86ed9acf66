"""What becomes of IPython's magics when cells run again."""

import re

# These display, ask or install, or have done their work on the disk already.
_SKIPPED = frozenset(
    "aimport autoreload bash cat clear conda config cp debug edit gradtrace history html javascript js latex "
    "ll load ls mamba markdown matplotlib micromamba mkdir mv pdb pinfo pinfo2 pip pwd rm rmdir save script "
    "sh svg tensorboard timeit uv who whos writefile".split()
)
_SKIPPED_EXTENSIONS = frozenset({"autoreload", "gradviz", "tensorboard"})
_WRAPPERS = re.compile(r"(?:(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(?:gradtrace|time|capture|prun)\b.*\n)+")


def is_skipped(name: str, line: str) -> bool:
    if name in ("load_ext", "reload_ext", "unload_ext"):
        return line.partition("#")[0].strip() in _SKIPPED_EXTENSIONS
    return name in _SKIPPED or (name == "store" and not line.startswith("-r"))


def without_wrappers(text: str) -> str:
    """Blank lines in place of the cell magics that only watch their body run."""
    found = _WRAPPERS.match(text)
    return "\n" * found[0].count("\n") + text[found.end() :] if found else text
