"""The comment with which a user accepts a finding on one line."""

import re
import tokenize
from contextlib import suppress
from functools import lru_cache

_IGNORE = re.compile(r"#\s*gradviz:\s*ignore\b(?:\[(?P<kinds>[^\]]*)\])?")


@lru_cache(maxsize=1024)
def ignores(lines: str, kind: str) -> bool:
    """Whether a line ends in `# gradviz: ignore`, or in `# gradviz: ignore[kind, ...]` with this kind."""
    found = filter(None, (_IGNORE.search(_comment(line)) for line in lines.splitlines()))
    return any(each["kinds"] is None or kind in re.split(r"[\s,]+", each["kinds"]) for each in found)


def _comment(line: str) -> str:
    with suppress(tokenize.TokenError, SyntaxError):  # the line may be part of a longer statement
        for token in tokenize.generate_tokens(iter([line.strip() + "\n", ""]).__next__):
            if token.type == tokenize.COMMENT:
                return token.string
    return ""
