"""Hand-built traces for the renderers and the notebook's saved output."""

from gradviz.model.findings import Finding
from gradviz.model.graph import Edge, Graph, Node, SavedTensor
from gradviz.model.places import Edit, Fix, LibraryFrame, Place, Related
from gradviz.model.trace import FailedRule, TraceData

MARKUP = '<img src=x onerror="a()"> </script> &amp; \\N \\" } 名前 $x$ \\'


def at(source, span=None, *, kind=Place, cell=3, line=1, **fields):
    column = None if span is None else source.index(span)
    end = None if span is None else column + len(span)
    return kind(source=source, column=column, end_column=end, cell=cell, line=line, **fields)


def related(source, span, role, label, **fields):
    return at(source, span, kind=Related, role=role, label=label, **fields)


def finding(**fields):
    defaults = {"id": "f", "kind": "nonfinite", "severity": "error", "title": "`x` is NaN"}
    return Finding(**(defaults | {"culprit": at("y = x.log()", "x.log()")} | fields))


def trace(*findings, **fields):
    defaults = {"id": "t", "status": "finished", "steps": 2, "operations": 1200, "backward_calls": 2}
    return TraceData(**(defaults | fields), findings=findings)


def overwritten_weight():
    call = "        scores, carry = net(tokens, carry)"
    saving = related(
        "        steps, state = self.rnn(self.table(tokens), state)",
        "self.rnn(self.table(tokens), state)",
        "saved",
        "saved at version 1, in step 0",
        cell=2,
        line=19,
        module="net.rnn",
        library=(LibraryFrame("torch/nn/modules/rnn.py", 1124, "forward"),),
    )
    carrying = related(call, "carry", "carried", "`carry` takes step 0's graph into step 1", line=5)
    detach = Edit(
        file=None,
        cell=3,
        cell_id="c",
        start=5,
        stop=6,
        original=f"{call}\n",
        text=f"{call}\n        carry = tuple(part.detach() for part in carry)\n",
    )
    weight = SavedTensor(slot="weight", name="net.rnn.weight_ih_l1", saved_version=1, current_version=2)
    graph = Graph(
        nodes=(
            Node(id=0, kind="parameter", op="parameter", name="net.rnn.weight_ih_l1", progress="pending"),
            Node(id=1, kind="operation", op="lstm", step=0, place=0, progress="failed", saved=(weight,)),
            Node(id=2, kind="operation", op="lstm", step=1, place=0, module="net.rnn", progress="ran"),
        ),
        edges=(Edge(source=0, target=1), Edge(source=1, target=2, shape=(2, 4, 16), carrier="carry")),
        places=(at(saving.source, cell=2, line=19),),
        root=2,
    )
    found = finding(
        kind="inplace-modified",
        title="`optimizer.step()` changed `net.rnn.weight_ih_l1` while an earlier graph still needed it",
        step=1,
        culprit=at("        optimizer.step()", "optimizer.step()", line=9),
        label="written here, now version 2 (with 7 more parameters of `net.rnn`)",
        related=(carrying, saving),
        notes=("`retain_graph=True` on line 8 keeps the old graph; it does not cure this",),
        help=(
            "detach `carry` between steps; its values carry on, and gradients stop at the batch boundary, "
            "which is what truncated backpropagation through time means",
        ),
        fixes=(
            Fix(
                title="detach `carry`", safety="changes-gradients", effect="Gradients stop.", edits=(detach,)
            ),
            Fix(title="train across k batches", safety="advice"),
        ),
        graph=graph,
        culprit_node=1,
    )
    error = "RuntimeError: a variable has been modified by an inplace operation. Hint: guess."
    return trace(found, status="failed", error=error, ignored=2, blind_spots=("code under `torch.compile`",))


def with_text_everywhere(text):
    place = Place(file=text, line=1, source=text, module=text, library=(LibraryFrame(text, 1, text),))
    edit = Edit(file=text, cell=None, cell_id=None, start=1, stop=2, text=f"{text}\n", original="old\n")
    graph = Graph(
        nodes=(
            Node(id=0, kind="input", op=text, progress="ran"),
            Node(id=1, kind="operation", op="add", name=text, progress="ran", step=0, place=0),
        ),
        edges=(Edge(source=0, target=1, carrier=text),),
        places=(place,),
    )
    found = finding(
        kind=text,
        title=text,
        culprit=place,
        label=text,
        related=(Related(role=text, source=text),),
        notes=(text,),
        help=(f"`{text}`",),
        fixes=(Fix(title=text, safety="safe", effect=text, edits=(edit,)),),
        graph=graph,
    )
    failed = (FailedRule(kind=text, fault=text),)
    return trace(found, error=text, fault=text, blind_spots=(text,), failed_rules=failed)


GAPS = [
    ({"fault": "KeyError: 3"}, "KeyError: 3 (nothing after this was checked)"),
    ({"failed_rules": [{"kind": "graph-cut", "fault": "KeyError: 3"}]}, "once its rule had failed"),
    ({"unseen_backward_calls": 2}, "2 backward calls that ran out of the trace"),
]
"""Fields that leave a run partly unchecked, and what a view then says."""


def with_gap(fields):
    """Code after which the snapshots of the sessions in a process have these fields, until `gap.stop()`."""
    return (
        "import msgspec, unittest.mock, gradviz.session\n"
        "def snapshot(self, real=gradviz.session.Session.snapshot):\n"
        f"    return msgspec.convert(msgspec.to_builtins(real(self)) | {fields!r}, type(real(self)))\n"
        "gap = unittest.mock.patch('gradviz.session.Session.snapshot', snapshot)\n"
        "gap.start();\n"
    )
