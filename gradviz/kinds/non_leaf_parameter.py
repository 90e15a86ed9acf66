import ast
from functools import partial

from gradviz.analysis import lineage, naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.base import Rule
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding
from gradviz.model.places import Fix
from gradviz.model.training import NonLeafRefused
from gradviz.report import raised
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import called
from gradviz.source.syntax import Span, innermost


class NonLeafParameter(Rule):
    """An optimizer is given a tensor that is no leaf.

    Only a leaf collects gradients. Any operation on one, even `* 0.01` or `.to(device)`, gives a new tensor
    that is not a leaf. Do the operation first, and ask for gradients last. If such a tensor is left out of
    the optimizer, nothing is raised, and the kind is `not-updated`.

    The culprit is the line that made it a non-leaf.
    """

    kind = "non-leaf-parameter"
    order = 35
    facts = (NonLeafRefused,)
    error_texts = ("can't optimize a non-leaf Tensor",)

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, NonLeafRefused):
            self.add(fact.site, partial(self._finding, fact), explains=raised(fact.site, fact.error))

    def _finding(self, fact: NonLeafRefused) -> Finding:
        value, made = fact.value, _making(fact)
        known = [*(target.text for target in (names.assigned_to(made) if made else ())), *fact.names]
        result = f", but the result of {words.code(value.op.name)}" if lineage.traced(value) else ""
        return self.finding(
            "error",
            f"{words.code(known[0]) if known else 'a tensor for the optimizer'} is not a leaf{result}",
            made or fact.site,
            label="gives a new tensor, which collects no gradient" if made else "refuses it",
            step=value.step,
            names=known,
            related=[naming.mention(made and fact.site, "refused", "takes only leaves")],
            help=["compute the starting values first, and wrap them in `nn.Parameter` last"],
            fixes=partial(offers, partial(_make_leaf, made)),
            **Drawing(None, [value]).showing([value], [*value.inputs, value]),
        )


def _making(fact: NonLeafRefused) -> Span | None:
    if lineage.traced(fact.value):
        return innermost(fact.value.site)
    nearby = naming.documents_near(fact.site)
    bound = (each for name in fact.names for each in names.bindings(name, nearby))
    return next((each.part("value") for each in bound if isinstance(each.node, ast.Assign)), None)


def _make_leaf(made: Span | None) -> Fix:
    whole, patch = need(made), Patch()
    require(
        len(names.assigned_to(whole)) == 1 and not isinstance(whole.node, ast.ListComp | ast.List | ast.Tuple)
    )
    wrapped = whole.part("func", "value") or whole.part("left")
    if wrapped and called(wrapped) == "Parameter" and wrapped.arguments:
        patch.unwrap(wrapped, wrapped.arguments[0])
        patch.wrap(whole, f"{edits.source(need(wrapped.part('func')))}(", ")")
    else:
        patch.append(whole, ".detach().requires_grad_()")
    return changing(
        patch, "Make the result the leaf", "It starts from the same values, and is what is trained."
    )
