"""The bytes are held to a device's own count in tests/capture/test_memory.py."""

from gradviz.kinds.out_of_memory.rule import OutOfMemory
from gradviz.model.census import Census, Exhaustion, Stored
from gradviz.model.facts import End
from tests.kinds.facts import Script, blamed, hear

EXAMPLES = ["shape_field_grid"]
ADVICE_ONLY = ["shape_field_grid"]


def running_out(old_bytes):
    script = Script("for x in data:\n    score = w.exp()\n    kept.append(score)\n    loss = w.sum()")
    score = script.call("exp", "w.exp()", script.parameter("w"))
    old = Stored("cuda:0", old_bytes, "saved", call=score, savers=[score], is_old=True)
    old.holders = frozenset(["kept"])
    census = Census(3, [Stored("cuda:0", 1000, "parameters"), old], held={"kept": score})
    return [Exhaustion(site=script.site("w.sum()"), stage="forward", census=census, device="cuda:0"), End(3)]


def test_old_graphs_that_fill_the_device_are_blamed_where_they_are_stored():
    (finding,) = hear(OutOfMemory, running_out(9000))
    assert finding.title == "`cuda:0` ran out of memory: `kept` keeps 9 kB in the graphs of earlier steps"
    assert blamed(finding) == "kept.append(score)"


def test_a_small_old_graph_is_not():
    (finding,) = hear(OutOfMemory, running_out(50))
    assert (blamed(finding), finding.names) == ("w.sum()", ())
