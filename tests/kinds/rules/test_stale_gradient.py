from gradviz.kinds.stale_gradient.rule import StaleGradient
from tests.kinds.facts import Script, blamed, edited, hear, sgd

EXAMPLES = ["keyword_spotter"]


def training(cleared):
    script, optimizer = Script("for x in data:\n    w.sum().backward()\n    optimizer.step()"), sgd()
    weight = script.parameter("w", optimizer)
    for step in range(3):
        yield script.backward("w.sum().backward()", script.call("sum", "w.sum()", weight), step)
        reused_from = None if cleared or not step else 0
        yield script.update("optimizer.step()", optimizer, weight, step=step, reused_from=reused_from)


def test_the_step_that_reuses_gradients_is_blamed():
    (finding,) = hear(StaleGradient, training(cleared=False))
    assert (blamed(finding), finding.step, finding.count) == ("optimizer.step()", 1, 2)
    assert "optimizer.zero_grad()" in edited(finding)


def test_cleared_gradients_are_quiet():
    assert hear(StaleGradient, training(cleared=True)) == []
