from gradviz.kinds.inplace_modified.rule import InplaceModified
from gradviz.model.facts import Saved
from gradviz.model.records import Write
from tests.kinds.facts import Script, blamed, edited, hear, node_of

EXAMPLES = ["next_word_lstm", "detector_input_optimisation", "gan_curve_generator"]


def test_the_write_is_blamed_and_the_saving_line_shown():
    script = Script("h = w.exp()\nh += 1\nh.backward()")
    result = script.call("exp", "w.exp()", script.parameter("w"))
    written = script.call("add_", "h += 1", result)
    write = Write(written.op, written.site, 0, written.serial, 1, result, written)
    failed = script.backward("h.backward()", written, error="RuntimeError: modified")
    failed.failed_node = node_of(failed, result)
    assert hear(InplaceModified, [failed]) == []
    failed.failed_node.saved = (Saved("result", shape=(3,), version=1, expected=0, writes=(write,)),)
    (finding,) = hear(InplaceModified, [failed])
    assert (blamed(finding), finding.related[0].role, finding.related[0].line) == ("h += 1", "saved", 1)
    assert edited(finding) == ["h = h + 1"]
