import ast
import re
from functools import partial

from gradviz import operators
from gradviz.analysis import lineage, naming, settings, words
from gradviz.analysis.rewrites.locate import call_at
from gradviz.analysis.rewrites.offer import changing, need, offers, require
from gradviz.kinds.base import Rule
from gradviz.model.facts import BackwardPass, Fact
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.places import Fix
from gradviz.model.records import Site, Value
from gradviz.model.training import Recomputed
from gradviz.report import Report, Symptom, raised
from gradviz.source import edits, names
from gradviz.source.edits import Patch
from gradviz.source.search import is_constant, reads
from gradviz.source.syntax import location, span_of

_SHAPE = re.compile(r"'shape': torch\.Size\((\[.*?\])\)")
_SAME = "make it depend on its arguments alone: no cache, counter or flag that changes before backward"


class CheckpointMismatch(Rule):
    """A checkpointed function computes something else when it is recomputed.

    `checkpoint` keeps no activations, and calls the function again during backward. If that call differs,
    the gradient is that of another function. PyTorch raises when a shape differs, and otherwise says
    nothing. The usual causes are a cache that the first call filled, a `lambda` whose loop variable has
    moved on, and random numbers from outside torch.

    In the steps that are looked at closely, each call of the second run is compared with the first: its
    weights, its shape and, on the CPU, its total. The culprit is the first line that differs.
    """

    kind = "checkpoint-mismatch"
    order = 36
    facts = (Recomputed, BackwardPass)
    error_texts = (
        "Recomputed values for the following tensors have different metadata than during the forward pass",
        "A different number of tensors was saved during the original forward and recomputation",
    )

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._latest: Recomputed | None = None

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Recomputed):
            self._latest = fact
            if fact.first is not None:
                used = (each.leaf for each in fact.first.inputs if each.leaf)
                swapped = Symptom.NO_GRADIENT.of([*used, *fact.weights] if fact.weights else ())
                self.add(location(fact.site), partial(self._differs, fact, None), explains=swapped)
        elif isinstance(fact, BackwardPass) and fact.error and "CheckpointError" in fact.error:
            seen = self._latest if self._latest and self._latest.step == fact.step else None
            cause = location((seen or fact).site)
            self.retract(cause)
            build = partial(self._differs, seen, fact) if seen else partial(self._unseen, fact, fact.error)
            self.add(cause, build, explains=raised(fact.site, fact.error))

    def _differs(self, fact: Recomputed, failed: BackwardPass | None) -> Finding:
        first, others = fact.first, naming.leaf_names(fact.weights)
        own = naming.leaf_names(each.leaf for each in first.inputs if each.leaf) if first else []
        if first is None:
            label, note = "runs only the second time", None
        elif fact.weights:
            label = "calls another layer the second time"
            note = f"forward used {naming.parameters(own)}, and backward {naming.parameters(others)}"
        else:
            label = "runs only the second time" if fact.parted else "gives another result the second time"
            is_resized = fact.shape is not None and fact.shape != tuple(first.shape)
            shapes = f"has shape {words.shape(first.shape)} in forward, and {words.shape(fact.shape or ())}"
            note = f"{naming.quoted(first)} {shapes if is_resized else 'has other values'} in backward"
        involved, culprit = [first, *first.inputs] if first else [], _culprit(fact)
        is_late = bool(fact.weights) and culprit is fact.site
        return self.finding(
            "error" if failed else "warning",
            f"{naming.quoted_call(fact.site, 'checkpoint')} computes something else the second time",
            culprit,
            label=label,
            step=fact.step,
            names=[*naming.one_per_layer([*own, *others]), *map(naming.name_of, involved)],
            related=[
                naming.mention(
                    None if culprit is fact.site else fact.site, "checkpoint", "runs it again in backward"
                ),
                naming.mention(failed and failed.site, "backward", "raised"),
            ],
            notes=[note, None if failed else "nothing is raised, and the gradient is wrong"],
            help=["pass the layer itself, or bind it as a default argument" if is_late else _SAME],
            fixes=partial(offers, partial(_bind_now, fact), partial(_keep_random_state, fact), most=1),
        )

    def _unseen(self, failed: BackwardPass, error: str) -> Finding:
        calls = naming.calls_near("checkpoint", failed.site)
        shapes = _SHAPE.findall(error)[:2]
        return self.finding(
            "error",
            "a checkpointed function differs when it is recomputed",
            calls[0] if len(calls) == 1 else failed.site,
            label="runs it again in backward" if len(calls) == 1 else "raised",
            step=failed.step,
            names=[names.abbreviate(given) for call in calls for given in call.arguments[:1]],
            related=[
                naming.mention(each, "checkpoint", "may be this one") for each in calls if len(calls) > 1
            ],
            notes=[
                f"a tensor of shape {shapes[0]} came back as {shapes[1]}" if len(set(shapes)) == 2 else None,
                "the two runs were not compared line by line, as they are in a trace's first steps",
            ],
            help=[_SAME],
        )


def _culprit(fact: Recomputed) -> naming.Where:
    first, depth = fact.first, len(fact.site.frames)
    if first is None or (fact.parted and not fact.weights):
        return fact.parted or fact.site
    if fact.weights:  # the line that picked the layer, and not one inside it
        frames = first.site.frames
        call = span_of(frames[-depth - 1]) if len(frames) > depth else None
        return call if call and frames[-depth - 1].code.co_name != "<lambda>" else fact.site
    return _uncompared_source(first, fact.site) or first


def _uncompared_source(first: Value, checkpoint: Site) -> naming.Where | None:
    """Masks, indices and draws are not compared, so a difference in one shows only where it is used."""

    def is_uncompared(value: Value) -> bool:
        frames, outer = value.site.frames, checkpoint.frames
        is_inside = len(frames) > len(outer) and frames[-len(outer) :] == outer
        return is_inside and value.step == first.step and not value.requires_grad

    behind = [each for each in lineage.walk(first.inputs, is_uncompared) if is_uncompared(each)]
    drawn = next((each for each in behind if each.op.has(Trait.RANDOM)), None)
    if drawn is not None:
        return drawn
    brought = next((each for each in behind if each.op is operators.OUTSIDE and not each.names), None)
    return brought and (naming.origin_of(brought) or brought)


def _bind_now(fact: Recomputed) -> Fix:
    call = call_at(fact.site)
    function, loop = next(iter(call.arguments), call), need(call.loop)
    node, body = function.node, need(function.part("body") if isinstance(function.node, ast.Lambda) else None)
    assert isinstance(node, ast.Lambda)
    given = [each.arg for each in node.args.args]
    moving = {target.text for each in (loop, *call.statement.block) for target in names.targets(each)}
    late = sorted(name for name in moving if name.isidentifier() and name not in given and reads(body, name))
    require(late and ast.unparse(node.args) == ", ".join(given))
    patch, arguments = Patch(), ", ".join([*given, *(f"{name}={name}" for name in late)])
    patch.replace(function, f"lambda {arguments}: {edits.source(body)}")
    return changing(patch, f"Bind {words.listed_code(late)} now", "Backward then repeats what forward did.")


def _keep_random_state(fact: Recomputed) -> Fix:
    chosen = [each for each in settings.given_as("preserve_rng_state", fact.site) if is_constant(each, False)]
    first = need(fact.first)
    require(
        len(chosen) == 1 and any(each.op.has(Trait.DROPOUT, Trait.RANDOM) for each in (first, *first.inputs))
    )
    patch = Patch()
    patch.replace(chosen[0], "True")
    return changing(patch, "Preserve the random state", "Backward then sees the numbers that forward drew.")
