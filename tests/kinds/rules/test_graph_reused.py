from gradviz.kinds.graph_reused.rule import GraphReused
from gradviz.model.facts import EarlierPass
from tests.kinds.facts import Script, edited, hear, node_of

EXAMPLES = ["stateful_autoencoder", "translator_on_cached_embeddings", "multitask_shared_trunk"]
ADVICE_ONLY = {"style_hooks_closed": "the hook was removed, and only the user knows whether that was meant"}


def test_a_tensor_that_two_losses_share_is_blamed():
    script = Script("h = w.exp()\na = h.sum()\nb = h.mean()\na.backward()\nb.backward()")
    shared = script.call("exp", "w.exp()", script.parameter("w"))
    first, second = script.call("sum", "h.sum()", shared), script.call("mean", "h.mean()", shared)
    earlier = EarlierPass(script.site("a.backward()"), 0, 99, False, True, {shared.serial, first.serial})
    failed = script.backward("b.backward()", second, error="RuntimeError: freed", earlier=(earlier,))
    failed.failed_node = node_of(failed, shared)
    assert hear(GraphReused, [failed]) == []
    failed.failed_node.freed = True
    (finding,) = hear(GraphReused, [failed])
    assert finding.title.startswith("`h` feeds two backward passes")
    assert edited(finding) == ["(a + b).backward()"]
