from gradviz.kinds.silent_mutation import SilentMutation
from gradviz.model.facts import Mutation, Saved
from gradviz.model.records import Write
from tests.kinds.facts import Script, blamed, edited, hear

EXAMPLES = ["curve_gan_plain_sgd", "gridworld_reinforce"]


def test_a_write_through_data_counts_once_in_each_step():
    script = Script("h = w.exp()\nh.data.mul_(2)\nh.backward()")
    result = script.call("exp", "w.exp()", script.parameter("w"))
    written = script.call("mul_", "h.data.mul_(2)", script.call("data", "h.data", result, grad=False))
    write = Write(written.op, written.site, 0, written.serial, 0, result, written, unversioned=True)
    passes = [script.backward("h.backward()", result, step) for step in (0, 0, 1)]
    saved = Saved("result", shape=(3,), version=0)
    (finding,) = hear(SilentMutation, [Mutation(each, each.nodes[0], saved, write) for each in passes])
    assert (blamed(finding), finding.count) == ("h.data.mul_(2)", 2)
    assert edited(finding) == ["h = w.exp().clone()"]
