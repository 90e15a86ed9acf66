"""Moves the making of an optimizer out of its loop."""

from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.model.places import Fix
from gradviz.model.records import Site
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import parts
from gradviz.source.syntax import statements


def hoist(site: Site) -> Fix:
    statement = call_at(site).statement
    loop, made = need(statement.loop), [target.text for target in names.targets(statement)]
    require(len(made) == 1 and statement.parent == loop and not loop.loop)
    others = (each for each in statements(loop.document, loop.node) if each != statement)
    changed = {target.text for each in others for target in names.targets(each)}
    require(changed.isdisjoint(part.text for part in parts(statement)))
    patch = Patch()
    patch.delete(statement)
    patch.insert_before(loop, edits.lines_of(statement))
    return changing(patch, "Make the optimizer once", "Its moments then build up over the whole run.")
