"""The warning takes several processes, and is tested in tests/ranks."""

from dataclasses import replace

from gradviz.kinds.ranks_differ import RanksDiffer
from gradviz.model.records import ModuleRecord
from tests.kinds.facts import Script, blamed, edited, hear

EXAMPLES = []


def training(*wrappers):
    script = Script("loss = model.module(x)\nloss.backward()")
    weight = script.parameter("model.module.weight")
    weight.leaf.is_replicated = True
    loss = script.call("linear", "model.module(x)", weight)
    loss.module, loss.site = ModuleRecord("Linear"), replace(loss.site, wrappers=frozenset(wrappers))
    return [script.backward("loss.backward()", loss)]


def test_a_call_past_the_wrapper_is_noted():
    (finding,) = hear(RanksDiffer, training())
    assert (finding.severity, blamed(finding)) == ("note", "model.module(x)")
    assert edited(finding) == ["loss = model(x)"]


def test_a_call_through_the_wrapper_is_not():
    assert hear(RanksDiffer, training("DistributedDataParallel.forward")) == []
