"""Builds records and facts by hand, so that a rule can be tested without torch."""

from itertools import count

from gradviz import operators
from gradviz.analysis.rewrites.offer import FAILED
from gradviz.model.facts import BackwardNode, BackwardPass, LeafUpdate, Update
from gradviz.model.records import Document, Frame, Leaf, OptimizerRecord, Site, Value
from gradviz.model.steps import Detail
from gradviz.model.training import Objective, Review
from gradviz.report import Report


class Script:
    """The user's code, which is compiled and never run. Its methods make what capture would have recorded."""

    def __init__(self, code):
        self._document = Document("script.py", None, None, code, code)
        self._code = compile(code, "script.py", "exec")
        self._sites, self._numbers = {}, count(1)

    def site(self, expression):
        """Where the first expression with exactly this text runs, at the top level."""
        lines = self._document.code.split("\n")
        for index, (line, _, start, stop) in enumerate(self._code.co_positions()):
            if line and lines[line - 1][start:stop] == expression:
                frame = Frame(self._code, 2 * index, self._document)
                return self._sites.setdefault(expression, Site((frame,), order=index))
        raise LookupError(expression)

    def parameter(self, name, optimizer=None, shape=(3,)):
        number = next(self._numbers)
        leaf = Leaf(True, 3, number, name, optimizer=optimizer, alive=lambda: True)
        return Value(operators.OUTSIDE, Site(), None, 0, number, (), shape, "float32", True, _gone, leaf=leaf)

    def call(self, op, expression, *inputs, shape=(3,), step=0, grad=None, dtype="float32", **fields):
        """The result of a call, which has a node if it requires `grad`: by default, if an input does."""
        grad = any(each.requires_grad for each in inputs) if grad is None else grad
        number, site = next(self._numbers), self.site(expression)
        nodes = {"first_node": number, "last_node": number + 1} if grad else {}
        head = operators.operator(op), site, None, step, number, inputs, shape, dtype, grad, _gone
        return Value(*head, **nodes, **fields)

    def backward(self, expression, loss, step=0, norm=1.0, **fields):
        """A pass in full detail, in which each leaf behind the loss gets a gradient of this `norm`."""
        values = [loss]
        for value in values:
            values += [each for each in value.inputs if value.requires_grad and each not in values]
        nodes = {
            v: BackwardNode(v.serial, v.op.name, value=v, leaf=v.leaf) for v in values if v.requires_grad
        }
        for value, node in nodes.items():
            node.children = [nodes.get(each) for each in value.inputs]
        usual = {
            "accumulates": True,
            "retained": False,
            "detail": Detail.NODES,
            "nodes": list(nodes.values()),
            "gradients": {value.leaf: norm for value in nodes if value.leaf},
            "recent": values[::-1],
        }
        return BackwardPass(site=self.site(expression), step=step, roots=(loss,), **usual | fields)

    def update(self, expression, optimizer, *parameters, step=0, reused_from=None, lost_at=None):
        optimizer.steps += 1
        applied = lost_at is None
        uses = [LeafUpdate(each.leaf, applied, reused_from, lost_at, changed=applied) for each in parameters]
        return Update(self.site(expression), step, optimizer, uses)


def objective(script, optimizer, weight, losses, rates=None, **fields):
    """The course of a loop with `loss.backward()` and `optimizer.step()`."""
    sites, steps = (script.site("optimizer.step()"), script.site("loss.backward()")), list(range(len(losses)))
    rates = rates or [0.1] * len(losses)
    return Objective(
        optimizer, *sites, {weight.leaf}, len(losses), steps, losses, rates, losses[-1], **fields
    )


def review(*objectives):
    return Review(list(objectives), objectives[0].count, is_final=True)


def _gone():
    return None


def sgd():
    return OptimizerRecord("SGD", "optimizer")


def node_of(backward, value):
    return next(node for node in backward.nodes if node.value is value)


def hear(rule, facts):
    """The findings of one rule after these facts, which may be made one by one as it listens."""
    report = Report()
    listener = rule(report)
    for fact in facts:
        if type(fact) in rule.facts:
            listener.observe(fact)
    assert FAILED not in [fix.title for finding in report.findings() for fix in finding.fixes]
    return report.findings()


def blamed(finding):
    place = finding.culprit
    return place.source[place.column : place.end_column]


def edited(finding):
    """The lines that the first fix writes."""
    return [line.strip() for edit in finding.fixes[0].edits for line in edit.text.splitlines()]
