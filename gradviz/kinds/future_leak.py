from functools import partial

from gradviz.analysis import naming, words
from gradviz.kinds.base import Rule
from gradviz.model.experiments import FutureSeen
from gradviz.model.facts import Fact
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.source.syntax import location

WEAK_MASK = 100.0
_THROUGH = {
    "shift": "it goes through a mask or integers that are computed from later tokens",
    "choice": "this may be accepted: it goes through a choice that the model makes, as a router does",
    "layout": "this may be meant: it goes through a mask or a count, and the changed tokens may have put "
    "padding or separators where they never are",
}


class FutureLeak(Rule):
    """A model that is meant to be causal sees later positions.

    Only a [deep trace](../deep.md) finds this. It changes the later positions of the input, plays the forward
    pass again, and looks whether a prediction at an earlier position changes. Such a model reads off its own
    targets: its training loss is very good, and what it generates is not.

    A model shows that it is meant to be causal by targets that are its input, shifted by up to four
    positions, or by a triangular mask, `is_causal=True` or padding on the left alone. Bidirectional encoders
    show none of these. Positions that the loss does not score, such as the prompt of a prefix model, may see
    ahead. Without shifted targets, a leak gets a warning only if it is in the masked attention itself, and
    else a note. So does one that passes through a sampled code, as in a variational autoencoder,
    through a choice of the model's, such as a router's, or through a count of tokens, such as a length.

    The culprit is the operation at which the change moves to earlier positions, or the one that applies
    the mask which should have kept it from there.
    """

    kind = "future-leak"
    order = 132
    facts = (FutureSeen,)
    needs_experiment = True

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, FutureSeen):
            self.add(location(fact.call.site), partial(self._finding, fact), count=1)

    def _finding(self, fact: FutureSeen) -> Finding:
        call, data = fact.call, words.code(naming.text_of(fact.data))
        what = naming.operation(call) if naming.in_library_module(call) else naming.quoted(call)
        is_weak = fact.mask_adds is not None and fact.mask_adds < WEAK_MASK
        is_meant = (fact.shift or fact.is_masked) and not fact.is_sampled and fact.through in (None, "shift")
        return self.finding(
            "warning" if is_meant else "note",
            f"{what} lets earlier positions see later ones{', despite its mask' * fact.is_masked}",
            call,
            label="the future leaks in here",
            step=call.step,
            names=[
                naming.name_of(call),
                naming.module_of(call),
                fact.mask and naming.name_of(fact.mask),
                naming.name_of(fact.data),
            ],
            related=[
                naming.mention(fact.mask, "mask", "the mask"),
                naming.mention(None if fact.is_masked else fact.sign, "causal", "this part is causal"),
            ],
            notes=[
                f"with {data} changed from position {fact.position} of {fact.size} on axis {fact.axis}, "
                f"the prediction at position {fact.earlier} changed by {words.rounded(fact.change)}",
                f"the targets are that input, {words.counted(fact.shift, 'position')} on"
                if fact.shift
                else None,
                f"the mask is of floats, so it is added to the scores, and it adds at most {fact.mask_adds:g}"
                if is_weak
                else None,
                "this may be meant: a sampled code lies on the way" if fact.is_sampled else None,
                fact.through and _THROUGH[fact.through],
            ],
            help=[_advice(fact, is_weak)],
        )


def _advice(fact: FutureSeen, is_weak: bool) -> str:
    if fact.through:
        return "compute it for each position from that one and those before it, as `cumsum` does"
    if is_weak:
        return "put `-inf` where attention is forbidden, or give torch's attention a mask of booleans"
    if fact.is_masked:
        return "check the mask's side and diagonal, what `True` means here, and that it precedes the softmax"
    if fact.call.op.has(Trait.ATTENTION):
        return "give it a causal mask"
    return "let each position use only itself and those before it: mask, or pad on the left alone"
