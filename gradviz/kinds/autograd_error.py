from gradviz.analysis import naming, words
from gradviz.analysis.drawing import Drawing
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, Fact, FailedCall
from gradviz.model.findings import Finding
from gradviz.model.records import Site
from gradviz.report import raised

_ABOUT_AUTOGRAD = ("grad", "backward", "leaves", "leaf variable")
_ADVICE = {
    "implicitly created only for scalar outputs": "reduce the loss to one number, with `.mean()` or `.sum()`",
    "Use tensor.detach().numpy()": "detach it if it is only logged; if the loss depends on it, stay in torch",
    "differentiated Tensors does not require grad": "call `requires_grad_()` on it before the forward pass",
    "graph leaves) support the deepcopy": "detach the tensors that the object stores, then copy it",
    "incorrect number of gradients": "return one gradient, or None, for each argument of `forward`",
    "not have been used in the graph": "differentiate with respect to the very tensor that went into the "
    "forward pass",
}


class AutogradError(Rule):
    """PyTorch raised an autograd error that no other rule explains.

    The finding gives the message, the line, and what was observed: the tensors involved and how far
    backward got. It exists so that a failed run never shows a clean result.
    """

    kind = "autograd-error"
    order = 1000
    facts = (BackwardPass, FailedCall)
    error_texts = (
        "grad can be implicitly created only for scalar outputs",
        "Can't call numpy() on Tensor that requires grad",
        "One of the differentiated Tensors does not require grad",
    )

    def observe(self, fact: Fact) -> None:
        if not isinstance(fact, BackwardPass | FailedCall) or fact.error is None:
            return
        error, site = fact.error, fact.site if isinstance(fact, BackwardPass) else fact.call.site
        # An error that the user has accepted under its own kind is not news under this one.
        if self.report.explaining(raised(site, error)):
            return
        if isinstance(fact, BackwardPass) or any(phrase in error.lower() for phrase in _ABOUT_AUTOGRAD):
            self.add(site, lambda: self._finding(fact, error, site))

    def _finding(self, fact: BackwardPass | FailedCall, error: str, site: Site) -> Finding:
        if isinstance(fact, BackwardPass):
            backward, step, values = fact, fact.step, (*fact.roots, *fact.targets)
        else:
            backward, step, values = None, fact.call.step, fact.call.inputs
        drawing = Drawing(backward, values)
        inner = [node for node in backward.nodes if node.leaf is None] if backward else []
        ran = [node for node in inner if node.ran]
        unreached = (node for node in inner if ran and not node.ran)
        stuck = (backward and backward.failed_node) or next(unreached, None)
        tensors = [
            f"{words.code(naming.text_of(value))} has shape {words.shape(value.shape)} and "
            f"{'requires' if value.requires_grad else 'does not require'} grad"
            for value in values[:3]
        ]
        return self.finding(
            "error",
            f"{naming.quoted_call(site, 'autograd')} raised an autograd error",
            site,
            label="raised here; no rule traced it further back",
            step=step,
            unexplained_error=error[:2000],
            names=map(naming.name_of, values),
            related=[naming.mention(stuck and stuck.value, "failed", "backward got no further than this")],
            notes=[
                error.splitlines()[0][:400],
                *tensors,
                f"backward ran {len(ran)} of {words.counted(len(inner), 'node')}" if ran else None,
            ],
            help=[advice for phrase, advice in _ADVICE.items() if phrase in error],
            **drawing.showing([stuck, *values], [stuck, *values[:4]]),
        )
