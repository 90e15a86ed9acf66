from gradviz.kinds.frozen_moves.rule import FrozenMoves
from tests.kinds.facts import Script, blamed, edited, hear, sgd

EXAMPLES = ["molecule_encoder_frozen_stats", "accent_trunk_zeroed_grads_decay"]
LOOP = """
w.requires_grad_(False)
optimizer.zero_grad(set_to_none=False)
loss = v.sum()
loss.backward()
optimizer.step()
"""


def training(is_reached):
    script, optimizer = Script(LOOP), sgd()
    frozen, trained = script.parameter("w", optimizer), script.parameter("v", optimizer)
    frozen.leaf.frozen_at = script.site("w.requires_grad_(False)")
    yield script.backward("loss.backward()", script.call("sum", "v.sum()", trained, *[frozen] * is_reached))
    update = script.update("optimizer.step()", optimizer, frozen, trained)
    update.leaves[0].is_frozen = True
    yield update


def test_a_step_that_moves_a_frozen_parameter_is_blamed():
    (finding,) = hear(FrozenMoves, training(is_reached=False))
    assert (blamed(finding), finding.names) == ("optimizer.step()", ("w",))
    assert edited(finding) == ["optimizer.zero_grad(set_to_none=True)"]


def test_one_frozen_after_its_backward_is_meant_to_move():
    assert hear(FrozenMoves, training(is_reached=True)) == []
