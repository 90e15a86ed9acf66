import ast

from gradviz.analysis import naming
from gradviz.analysis.rewrites.locate import call_at, own_call
from gradviz.analysis.rewrites.offer import changing, need, require
from gradviz.kinds.wrong_mode.scores import Score
from gradviz.kinds.wrong_mode.spells import Spell
from gradviz.model.places import Fix
from gradviz.model.records import Value
from gradviz.source import flow
from gradviz.source.edits import Patch
from gradviz.source.search import called, parts, receiver
from gradviz.source.syntax import span_of


def train_again(spell: Spell) -> Fix:
    """The forward call that shares a function with backward is one that evaluation does not make."""
    switch, forward = call_at(spell.switch.site), need(spell.forward).site
    depth = flow.shared_depth(forward, need(spell.backward).site)
    require(depth and spell.is_whole and called(switch) == "eval")
    statement, model = need(span_of(forward.frames[-depth])).statement, receiver(switch)
    require(not any(map(statement.contains, naming.spans_of(need(spell.evaluation).site))))
    is_member = model.startswith("self.") and switch.owner is not None and switch.owner is statement.owner
    is_called = any((function := part.part("func")) and function.text == model for part in parts(statement))
    require(is_member or switch.scope is statement.scope or (is_called and _is_direct(spell)))
    patch = Patch()
    patch.insert_before(statement, f"{model}.train()")
    effect = "Dropout and batch statistics are then on in every training step."
    return changing(patch, "Go back to training mode", effect)


def _is_direct(spell: Spell) -> bool:
    """Whether the module that was switched holds all that the pass trains."""
    return need(spell.backward).gradients.keys() <= set(spell.switch.leaves)


def follow_mode(dropout: Value) -> Fix:
    call, patch = own_call(dropout), Patch()
    require(call.owner is not None and call.function_name == "forward")
    patch.set_keyword(call, "training", "self.training")
    return changing(patch, "Pass the module's mode", "Training is the same, and evaluation drops nothing.")


def evaluate_in_eval(score: Score) -> Fix:
    call = need(naming.model_call(score.layers[0].site))
    model = need(call.part("func"))
    require(score.is_whole_model and all(naming.model_call(layer.site) == call for layer in score.layers))
    require(isinstance(model.node, ast.Name | ast.Attribute) and _is_module(model.text, score.layers[0]))
    around = call.statement.enclosing
    block = next((each for each in around if isinstance(each.node, ast.With)), around[0])
    require(
        not any(
            isinstance(n, ast.Return | ast.Yield | ast.Break | ast.Continue) for n in ast.walk(block.node)
        )
    )
    patch = Patch()
    patch.insert_before(block, f"{model.text}.eval()")
    patch.insert_after(block, f"{model.text}.train()")
    effect = "The score is then that of the whole model, and leaves the running statistics alone."
    return changing(patch, "Evaluate in eval mode", effect)


def _is_module(text: str, layer: Value) -> bool:
    """Whether the callee is a module that holds the layer, and not a function or a method."""
    path = (layer.module and layer.module.name) or ""
    return text.rpartition(".")[2] in path.replace("[", ".").split(".")
