"""The fix for graphs that pile up."""

from functools import partial

from gradviz.fixes.locate import stored_items
from gradviz.fixes.offer import fix, need, offers, require
from gradviz.model.facts import Holder
from gradviz.model.places import Fix
from gradviz.source import names
from gradviz.source.edits import Patch
from gradviz.source.search import calls_in, following, reads
from gradviz.source.syntax import Span


def for_growth(holder: Holder, store: Span | None) -> tuple[Fix, ...]:
    return offers(partial(_store_detached, holder, store))


def _store_detached(holder: Holder, store: Span | None) -> Fix:
    statement, patch = need(store), Patch()
    name = names.stored_in(statement)[0].text
    # A variable that backward is called on later needs its graph.
    later = following(statement.statement)
    require(not any(reads(each, name) for each in later if calls_in([each], "backward")))
    for tensor in stored_items(statement, holder.newest):
        patch.append(tensor, ".detach()")
    effect = "The numbers and the training stay the same, and each graph is freed."
    return fix("Store it without its graph", "safe", effect, patch)
