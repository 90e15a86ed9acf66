from gradviz.kinds.not_updated.rule import NotUpdated
from gradviz.model.facts import End, GradientDropped
from tests.kinds.facts import Script, blamed, hear, sgd

EXAMPLES = ["configurable_depth_mlp"]
ADVICE_ONLY = {
    "draft_model_bf16_norms": "the dtype is chosen far from the step",
    "sentence_pairs_resume_old_model": "either model may be the one that is meant",
    "second_fold_old_optimizer": "the model is replaced inside the loop",
    "lazy_head_built_in_forward": "the layer's size is known only at the first batch",
    "prototypes_wrapped_again": "the new values may or may not be meant to replace the old",
    "cleared_after_warmup": "what the condition was meant to do cannot be known",
    "step_only_in_warmup": "what the condition was meant to do cannot be known",
}

CODE = """optimizer = SGD(head.parameters())
for x in data:
    loss = body.weight @ head.weight
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()
"""


def training(holds_body=True, clears=False):
    script, optimizer = Script(CODE), sgd()
    head, body = script.parameter("head.weight", optimizer), script.parameter("body.weight")
    body.leaf.optimizer = optimizer if holds_body else None
    held, lost_at = [head, body][: 1 + holds_body], script.site("optimizer.zero_grad()") if clears else None
    for step in range(4):
        loss = script.call("matmul", "body.weight @ head.weight", body, head, step=step)
        yield script.backward("loss.backward()", loss, step)
        yield from (GradientDropped(each.leaf, lost_at) for each in held if lost_at)
        yield script.update("optimizer.step()", optimizer, *held, step=step, lost_at=lost_at)
    yield End(4)


def test_a_parameter_that_the_optimizer_lacks_is_blamed_on_its_construction():
    (finding,) = hear(NotUpdated, training(holds_body=False))
    assert (blamed(finding), finding.names[0]) == ("SGD(head.parameters())", "body.weight")


def test_gradients_that_are_cleared_before_the_step():
    (finding,) = hear(NotUpdated, training(clears=True))
    assert blamed(finding) == "optimizer.zero_grad()"


def test_ordinary_training_is_quiet():
    assert hear(NotUpdated, training()) == []
