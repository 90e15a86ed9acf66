from gradviz.kinds.graph_growth import GraphGrowth
from gradviz.model.facts import Holder, RetainedGraphs
from gradviz.model.records import Holding
from tests.kinds.facts import Script, blamed, edited, hear

EXAMPLES = ["low_rank_image_fit"]


def counts(*held):
    script = Script("for x in data:\n    loss = w.sum()\n    kept.append(loss)")
    loss = script.call("sum", "w.sum()", script.parameter("w"), shape=())
    latest = ((loss, Holding("kept", ("list",), None)),)
    for steps in map(tuple, held):
        holder = Holder("kept", loss, len(steps), steps, (), 9, 900, False, (), latest=latest)
        yield RetainedGraphs(steps[-1], [holder])


def test_a_list_that_grows_is_blamed_where_it_is_filled():
    (finding,) = hear(GraphGrowth, counts(range(4), range(6)))
    assert (blamed(finding), finding.count) == ("kept.append(loss)", 6)
    assert edited(finding) == ["kept.append(loss.detach())"]


def test_a_window_that_begins_to_slide_is_withdrawn():
    assert hear(GraphGrowth, counts(range(4), range(6), range(2, 8))) == []
