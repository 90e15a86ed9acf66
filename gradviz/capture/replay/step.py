"""A recorded step that is kept, with what has been worked out about it."""

from functools import cached_property, partial
from pathlib import Path

from gradviz.capture.compat import api
from gradviz.capture.record import Modules
from gradviz.capture.replay import agreement, apart, export, names, summary
from gradviz.capture.replay.tape import Slot, Tape, Unplayable
from gradviz.model.findings import Finding
from gradviz.model.recording import RecordingSummary


class Step:
    """`alarm` is the finding for which it is kept. One that raised holds the `earlier` tape, for export."""

    def __init__(self, tape: Tape, modules: Modules) -> None:
        self.tape, self._modules = tape, modules
        self.alarm: Finding | None = None
        self.earlier: Tape | None = None
        self.is_examined = False
        self.summary: RecordingSummary | None = None
        self._checked: agreement.Agreement | str | None = None

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return names.of_modules(self.tape) | self._tensors

    @cached_property
    def _tensors(self) -> dict[str, Slot]:
        with api.without_functions():
            return names.of_tensors(self.tape, self._modules)

    def check(self) -> agreement.Agreement:
        if self._checked is None:
            try:
                self._checked = apart.run(self.tape, partial(agreement.check, self.tape))
            except Unplayable as problem:
                self._checked = str(problem)
        if isinstance(self._checked, str):
            raise Unplayable(self._checked)
        return self._checked

    def agreed(self) -> agreement.Agreement:
        """`check`, with an error for the user."""
        try:
            return self.check()
        except Unplayable as problem:
            raise LookupError(f"step {self.tape.step} could not be replayed: {problem}") from None

    def sum_up(self) -> None:
        self.check()
        self.summary = self.summary or apart.run(
            self.tape, partial(summary.of_tape, self.tape, self._tensors)
        )

    def export(self, path: Path) -> list[Path]:
        """Writes the program, and returns the files that it consists of."""
        if self.alarm is None:
            raise ValueError("there is no error or warning to reproduce")
        if not any(op.error for op in self.tape.ops):  # else the error itself is the check
            self.agreed()
        with api.without_functions():
            named = names.parameters(self.alarm.names, self._tensors, self._modules)
            other = self.tape.eager[1] if self.tape.eager else self.earlier
            known = names.shortest(names.of_tensors(other, self._modules) if other else {})
        known |= names.shortest(named | self._tensors)
        subject = export.Subject(self.tape, self.earlier, self.alarm, known, list(named.values()))
        return apart.run(self.tape, partial(export.write, subject, path))
