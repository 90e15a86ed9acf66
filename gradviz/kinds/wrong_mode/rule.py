from functools import partial

from gradviz.analysis import lineage, naming, words
from gradviz.analysis.rewrites.offer import offers
from gradviz.kinds.base import Rule
from gradviz.kinds.wrong_mode import fixes, scores
from gradviz.kinds.wrong_mode.scores import Score
from gradviz.kinds.wrong_mode.spells import MIN_STEPS, Spell, Spells
from gradviz.model.facts import BackwardPass, End, Fact, Update
from gradviz.model.findings import Finding
from gradviz.model.operators import Trait
from gradviz.model.records import ModuleRecord, Site, Value
from gradviz.model.steps import Detail
from gradviz.model.training import DropoutSkipped, Inference, ModeSwitch
from gradviz.report import Report
from gradviz.source import packages
from gradviz.source.search import keyword
from gradviz.source.syntax import innermost, location

MAX_WAITING = 16


class WrongMode(Rule):
    """Training runs with the whole model in `eval()`, or evaluation with dropout or batch statistics on.

    `eval()` turns dropout off and freezes batch normalisation until the next `train()`. It is a warning when:

    - a model is put in eval mode, evaluated, and then trained for three steps or more with no `train()`. The
      culprit is that `eval()`;
    - `F.dropout` is called without `training=`, and so drops units in a module that is in eval mode;
    - under `no_grad`, the answers of a model in training mode are set against the right ones. The culprit is
      the model's call.

    A model that trains in eval mode with no evaluation before it, as when a fine-tuning keeps its statistics
    or an earlier cell left it so, is a note. Single layers held in eval mode, repeated draws as in Monte
    Carlo dropout, a teacher, and scores that feed the loss are not reported.
    """

    kind = "wrong-mode"
    order = 113
    facts = (ModeSwitch, Inference, DropoutSkipped, BackwardPass, Update, End)

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._spells = Spells()
        self._scores: list[Score] = []
        self._training_batches: set[Site] = set()
        self._asked_to_train = -1
        self._skipped: ModuleRecord | None = None
        self._evaluated: tuple[BackwardPass, Value, ModuleRecord] | None = None
        self._is_forgotten = False

    def observe(self, fact: Fact) -> None:
        if isinstance(fact, Inference):
            self._note_inference(fact.value)
        elif isinstance(fact, DropoutSkipped):
            self._skipped = fact.module
        elif isinstance(fact, Update):
            self._note_update(fact)
        elif isinstance(fact, BackwardPass) and not fact.nested:
            self._review(fact)
            self._spells.note_pass(fact)
            self._evaluated = self._all_evaluated(fact) if fact.detail >= Detail.GRAPH else None
        elif isinstance(fact, ModeSwitch):
            self._review_spells()
            self._spells.note_switch(fact)
            self._asked_to_train = fact.step if fact.training else -1
        elif isinstance(fact, End):
            self._review(None)

    def _note_inference(self, value: Value) -> None:
        if value.op.has(Trait.DROPOUT):
            call = innermost(value.site) if packages.is_direct(value.site) else None
            if call and len(call.arguments) < 3 and not keyword(call, "training"):
                self.add(location(value.site), partial(self._always_drops, value), count=1)
        elif value.step != self._asked_to_train and len(self._scores) < MAX_WAITING:
            self._scores += filter(None, [scores.of_comparison(value)])

    def _note_update(self, update: Update) -> None:
        seen, optimizer = self._evaluated, update.optimizer
        is_due = optimizer is not None and optimizer.steps >= MIN_STEPS and not self._is_forgotten
        if (
            seen
            and is_due
            and any(use.leaf.module and use.leaf in seen[0].gradients for use in update.leaves)
        ):
            self.add(Update, partial(self._trained_in_eval, *seen), count=1)

    def _review(self, backward: BackwardPass | None) -> None:
        self._review_spells()
        is_sample = (
            backward is not None and backward.step < 2 and backward.accumulates and bool(backward.nodes)
        )
        used = set(lineage.walk(backward.roots)) if backward and (self._scores or is_sample) else set()
        if is_sample:
            self._training_batches |= {each.site for each in used if not each.requires_grad}
        for score in self._scores:
            if score.layers[0] not in used and (call := naming.model_call(score.layers[0].site)):
                self.add(call, partial(self._scored_in_training, score), count=1)
        self._scores = []

    def _review_spells(self) -> None:
        for spell in self._spells.forgotten():
            self._is_forgotten = True
            self.retract(Update)
            self.add(spell.switch.module, partial(self._never_undone, spell), spell.steps)

    def _all_evaluated(self, backward: BackwardPass) -> tuple[BackwardPass, Value, ModuleRecord] | None:
        calls = [n.value for n in backward.nodes if n.value and n.value.inputs and n.value.module]
        layers = [call for call in calls if any(map(lineage.is_parameter, call.inputs))]
        skipped, self._skipped = self._skipped, None
        if not layers or not all(call.evaluated for call in layers):
            return None
        idle = skipped or next((call.module for call in layers if call.op.has(Trait.KEEPS_STATISTICS)), None)
        return idle and (backward, layers[-1], idle)

    def _never_undone(self, spell: Spell) -> Finding:
        switch, forward = spell.switch, spell.forward
        model, layers = _name(switch.module), [_name(layer.module) for layer in switch.layers]
        kinds = {layer.keeps_statistics for layer in switch.layers}
        effects = ["dropout is off"] * (False in kinds) + ["batch statistics are frozen"] * (True in kinds)
        return self.finding(
            "warning",
            f"{words.code(model)} goes on training in eval mode",
            switch.site,
            label="no `train()` follows before the next steps",
            step=switch.step,
            names=[model, *layers],
            related=[
                naming.mention(forward and naming.model_call(forward.site), "forward", "trains in eval mode")
            ],
            notes=[f"{words.listed(effects)}, in {words.listed_code(layers)}"],
            help=["call `train()` again once the evaluation is over"],
            fixes=partial(offers, partial(fixes.train_again, spell)),
        )

    def _trained_in_eval(self, backward: BackwardPass, forward: Value, idle: ModuleRecord) -> Finding:
        return self.finding(
            "note",
            "the whole model is trained in eval mode",
            naming.model_call(forward.site) or backward.site,
            label="dropout is off, and batch statistics are frozen",
            step=backward.step,
            names=[_name(idle)],
            notes=[f"this affects {words.code(_name(idle))}"],
            help=["unless that is meant, call `train()` before the loop"],
        )

    def _always_drops(self, dropout: Value) -> Finding:
        module = naming.module_of(dropout)
        return self.finding(
            "warning",
            f"{naming.quoted(dropout)} drops units while {words.code(module or 'the model')} is in eval mode",
            dropout,
            label="`training` is True unless it is given",
            step=dropout.step,
            names=[module, naming.name_of(dropout)],
            help=["pass `training=self.training`, or `training=True` if the noise is meant"],
            fixes=partial(offers, partial(fixes.follow_mode, dropout)),
        )

    def _scored_in_training(self, score: Score) -> Finding:
        first, layers = score.layers[0], [naming.module_of(layer) or "" for layer in score.layers]
        moves_statistics = any(layer.op.has(Trait.KEEPS_STATISTICS) for layer in score.layers)
        return self.finding(
            "note" if score.batch.site in self._training_batches else "warning",
            f"the model is scored with {words.listed_code(layers, 2)} still in training mode",
            naming.model_call(first.site) or first,
            label="runs under `no_grad`, but not in eval mode",
            step=first.step,
            names=layers,
            related=[naming.mention(score.comparison, "scored", "compares its answers")],
            notes=["this data also changes the running statistics" if moves_statistics else None],
            help=["call `eval()` before the evaluation, and `train()` after it"],
            fixes=partial(offers, partial(fixes.evaluate_in_eval, score)),
        )


def _name(module: ModuleRecord) -> str:
    return module.name or module.kind
