from gradviz.kinds.checkpoint_mismatch import CheckpointMismatch
from gradviz.model.training import Recomputed
from tests.kinds.facts import Script, blamed, edited, hear

EXAMPLES = ["surrogate_lambda_sees_last_block", "policy_backbone_cache_checkpoint"]
ADVICE_ONLY = {
    "policy_backbone_cache_checkpoint": "whether the cache or the checkpoint should go cannot be known"
}
CALL = "checkpoint(lambda h: layer(h), h)"
LOOP = f"for layer in layers:\n    h = {CALL}\nloss.backward()"


def test_a_lambda_that_sees_the_last_layer_binds_its_own():
    script = Script(LOOP)
    first, last = script.parameter("layers[0].weight"), script.parameter("layers[1].weight")
    fact = Recomputed(script.site(CALL), 0, script.call("linear", CALL, first), None, (last.leaf,))
    (finding,) = hear(CheckpointMismatch, [fact])
    assert (finding.severity, blamed(finding)) == ("warning", CALL)
    assert edited(finding) == ["h = checkpoint(lambda h, layer=layer: layer(h), h)"]


def test_an_error_whose_runs_were_not_compared_says_so():
    script = Script(LOOP)
    loss = script.call("linear", CALL, script.parameter("w"))
    (finding,) = hear(CheckpointMismatch, [script.backward("loss.backward()", loss, error="CheckpointError")])
    assert (finding.severity, blamed(finding)) == ("error", CALL)
    assert "not compared" in finding.notes[0]
