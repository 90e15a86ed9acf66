import pytest

from gradviz.kinds.unused_parameter.rule import UnusedParameter
from gradviz.model.training import Review
from tests.kinds.facts import Script, blamed, hear, sgd

EXAMPLES = ["click_order_positions_not_added", "ddp_segmenter_spare_layer"]
LOOP = """
class Net:
    def __init__(self):
        self.used = Linear(3, 3)
        self.spare = Linear(3, 3)

    def forward(self, x, is_rare):
        return {}

loss = net(x)
loss.backward()
optimizer.step()
"""


def training(forward):
    script, optimizer = Script(LOOP.format(forward)), sgd()
    used, spare = (script.parameter(f"net.{name}.weight", optimizer) for name in ("used", "spare"))
    for step in range(4):
        yield script.backward("loss.backward()", script.call("linear", "net(x)", used), step)
        update = script.update("optimizer.step()", optimizer, used, spare, step=step)
        update.leaves[1].has_gradient = False
        yield update
    yield Review([], 4, is_final=True)


@pytest.mark.parametrize(
    ("forward", "severity"),
    [("self.used(x)", "warning"), ("self.spare(x) if is_rare else self.used(x)", "note")],
)
def test_it_is_a_warning_only_if_nothing_could_call_the_layer(forward, severity):
    (finding,) = hear(UnusedParameter, training(forward))
    assert (finding.severity, blamed(finding)) == (severity, "self.spare = Linear(3, 3)")
