"""Puts the origin of a difference between two deep traces into the user's names and lines."""

import math
import re
from dataclasses import replace

from gradviz.analysis import words
from gradviz.comparing.names import MAX_NAMES
from gradviz.comparing.origins import Cause, Origin, Pairing
from gradviz.comparing.steps import Step
from gradviz.model.comparison import Difference, Stage
from gradviz.model.fingerprints import Role
from gradviz.source import places

_SETTING = re.compile(r"(\w+)=(\([^)]*\)|[^,]*)")


def apart(size: float) -> str:
    """An estimate from one projection is good to a digit."""
    digit = float(f"{size:.1g}")
    return (
        "entirely"
        if digit >= 1
        else f"by about {100 * digit:g}%"
        if digit >= 1e-3
        else f"by about {words.rounded(digit)}"
    )


def describe(pairing: Pairing, origin: Origin, is_real: bool, before: int | None) -> Difference:
    """`before` is the last earlier step that both runs kept."""
    story = _Story(pairing, origin, is_real)
    if origin.is_real and not is_real:
        story.tell_of_rewrite()
    elif story.follows_other_passes():
        story.tell_of_passes()
    elif origin.cause is Cause.STATE:
        story.tell_of_state()
    elif origin.cause is Cause.BACKWARD:
        story.tell_of_backward()
    elif origin.cause is Cause.OUTSIDE:
        story.tell_of_outside(before)
    else:
        story.tell_of_call()
    return story.difference()


def operation(step: Step, index: int) -> str:
    call, module = step.call(index), _library_module(step, index)
    return f"{words.code(call.operator)} in {words.code(module)}" if module else words.code(call.text)


def _library_module(step: Step, index: int) -> str | None:
    """The layer that made the call, if the user did not write it."""
    return step.call(index).module if step.call(index).is_in_library else None


class _Story:
    def __init__(self, pairing: Pairing, origin: Origin, is_real: bool) -> None:
        self._pairing, self._origin, self._is_real = pairing, origin, is_real
        self._point(origin.a, origin.b)
        self._number, self._title, self._notes = pairing.b.number, "", list[str]()
        self._names = [self._call.name, _library_module(self._step, self._index)]
        is_data = not self._entry.is_learned and self._call.module is None
        self._stage: Stage = "input" if is_data else self._step.plan.stages[self._index] or "forward"

    def _point(self, a: int | None, b: int | None) -> None:
        """Makes this the entry that is shown: B's, if B has one."""
        self._a, self._b = a, b
        self._step, self._index = (self._pairing.a, a or 0) if b is None else (self._pairing.b, b)
        self._entry, self._call = self._step.plan.entries[self._index], self._step.call(self._index)

    def difference(self) -> Difference:
        origin, place = self._origin, self._step.plan.place(self._index)
        other = None if self._a is None or self._b is None else self._pairing.a.plan.place(self._a)
        is_same = other is None or (other.source.strip(), other.inside) == (
            place.source.strip(),
            place.inside,
        )
        return Difference(
            step=self._number,
            stage=self._stage,
            names=tuple(dict.fromkeys(filter(None, self._names)))[:MAX_NAMES],
            place=place,
            run="A" if self._b is None else "B",
            other_place=None if is_same else other,
            title=self._title,
            notes=tuple(self._notes),
            size=float(f"{origin.size:.2g}") if math.isfinite(origin.size) else None,
            inputs_equal=None if origin.upstream is None else not origin.upstream,
            is_rounding=not self._is_real,
        )

    def tell_of_outside(self, before: int | None) -> None:
        # Where one run makes it inside a layer, only the other has the user's name for it.
        entry, ours = self._entry, self._pairing.a.call(self._a or 0)
        call = ours if entry.role is Role.RESULT and self._a is not None else self._call
        name = words.code(call.name or call.text)
        self._names, self._stage = [call.name], "input"
        self._title = f"the input {name} differs"
        if call.name is None and (user := self._pairing.a.plan.user_of(self._a or 0)):  # as in a tuple
            self._names, self._title = [user], f"the input that {words.code(user)} gets from {name} differs"
        if entry.role is Role.PARAMETER:
            self._names = self._alike()
            self._stage, self._title = "parameters", f"{self._some()} began with other values"
            if entry.is_carried and before is not None:
                self._stage, self._number = "update", self._number - 1
                self._title = f"{self._some()} had other values by the start of step {self._number + 1}"
                seen = "no write that was seen accounts for it"
                thinned = f"the steps since {before} were thinned out, so it may have begun in any of them"
                self._notes.append(seen if before == self._number else thinned)
        self._notes.append(self._sizes())
        if self._stage == "input":
            is_made = self._show_maker()
            unseen = "this is its first use: it came from a loader, from NumPy or from before the trace"
            self._notes.append("it got its values here" if is_made else unseen)
            self._name_the_batch()

    def _show_maker(self) -> bool:
        """Of the two runs' lines, one that made the data tells more than one that only used it."""
        ends = (self._pairing.b, self._b), (self._pairing.a, self._a)
        made = [at is not None and not step.call(at).is_outside for step, at in ends]
        if made[0] != made[1]:
            self._point(*((None, self._b) if made[0] else (self._a, None)))
        return any(made)

    def follows_other_passes(self) -> bool:
        """Whether all was equal up to the first backward, and one run then went on to more of them."""
        ours, theirs = self._losses()
        own = theirs if self._step is self._pairing.b else ours
        return len(ours) != len(theirs) and bool(ours and theirs) and self._index > own[0]

    def _losses(self) -> tuple[list[int], list[int]]:
        a, b = ([*step.plan.outcomes[Role.LOSS].values()] for step in (self._pairing.a, self._pairing.b))
        return a, b

    def tell_of_passes(self) -> None:
        ours, theirs = self._losses()
        self._point(*((ours[len(theirs)], None) if len(ours) > len(theirs) else (None, theirs[len(ours)])))
        self._stage, self._names = "update", [self._call.name]
        self._title = f"the step has {words.counted(len(ours), 'backward pass')} in A and {len(theirs)} in B"
        self._notes.append("a step ends with an optimizer's update, and the runs agree up to its first pass")

    def tell_of_state(self) -> None:
        module = self._pairing.a.plan.user_of(self._a or 0)
        self._stage, self._names, self._number = "update", [module], max(self._number - 1, 0)
        self._title = f"a buffer or other state of {words.code(module or '')} differs"
        self._notes.append(self._sizes())

    def tell_of_rewrite(self) -> None:
        self._title = (
            f"from {operation(self._step, self._index)} on, the runs take other ways to the same end"
        )
        size = max(self._pairing.outcome.values())
        self._origin = replace(self._origin, size=size)
        self._notes.append(f"the step's loss, gradients and parameters differ {apart(size)} at most")

    def tell_of_call(self) -> None:
        origin, pairing, what = self._origin, self._pairing, operation(self._step, self._index)
        is_write = self._entry.role >= Role.GRADIENT and self._call.name is not None
        if is_write:
            self._names = self._alike()
        if origin.cause is Cause.OPERATIONS:
            self._title = self._extra_operation(what, is_write)
        elif is_write:
            part = "the gradient of " if self._stage == "gradient" else ""
            self._title = f"{what} leaves {part}{self._some()} with other values"
        elif self._entry.role is Role.LOSS:
            self._title = "the loss differs"
            self._notes.append("no input or parameter was seen to differ, and not all operations were kept")
        else:
            self._title = f"{what} gives another result"
        if origin.cause is Cause.ARGUMENTS and self._a is not None:
            self._notes.append(_arguments(pairing.a.plan.entries[self._a].arguments, self._entry.arguments))
        elif origin.cause is Cause.WIRING:
            ours, theirs = _given(pairing.a, self._a or 0), _given(pairing.b, self._index)
            self._notes.append(f"it is given {ours} in A and {theirs} in B")
        if origin.upstream is not None and origin.cause is not Cause.WIRING:
            given = "the parameters and their gradients" if is_write else "its inputs"
            state = (
                f"differed only {apart(origin.upstream)}"
                if origin.upstream
                else "were still equal, bit for bit"
            )
            self._notes += [f"{given} {state}"] if self._entry.operands else []
        self._notes.append(self._sizes())
        if origin.cause is Cause.RESULT and self._is_real:
            if self._call.draws:
                self._notes.append("it can draw random numbers, so the generator's state may differ")
            elif self._entry.role is Role.UPDATE and origin.upstream == 0:
                self._notes.append("its settings are equal too; the optimizer's state is not compared")
        if self._stage == "input":
            self._name_the_batch()

    def tell_of_backward(self) -> None:
        pairing, origin = self._pairing, self._origin
        self._stage, self._names = "gradient", self._alike()[::-1]
        size = f"the gradients differ {apart(origin.size)}, starting from {self._some()}"
        equal = "agrees to rounding" if origin.upstream else "is equal, bit for bit"
        self._notes += [f"the forward pass {equal}", size]
        least = max(pairing.rounding, origin.size / 10) if self._is_real else 0.0
        losses = pairing.a.plan.entries[origin.a or 0].operands
        if self._is_real and (cut := pairing.first_without_graph(losses)):
            self._tell_of_cut(*cut)
        elif (found := pairing.last_changed_gradient(least, losses)) is not None:
            self._tell_of_result(found)
        else:
            self._tell_of_parameter()

    def _tell_of_cut(self, step: Step, index: int) -> None:
        pairing, is_b = self._pairing, step is self._pairing.b
        self._point(*((pairing.back.get(index), index) if is_b else (index, None)))
        run = "B" if is_b else "A"
        if self._entry.role is Role.RESULT:
            self._names.insert(0, self._call.name)
            self._title = f"no gradient passes {operation(step, index)} in {run}"
        else:
            self._title = f"{words.code(self._call.name or self._call.text)} does not require grad in {run}"

    def _tell_of_result(self, found: int) -> None:
        pairing, own = self._pairing, self._pairing.pairs[found]
        self._point(found, own)
        name = self._call.name
        result = words.code(name) if name else f"the result of {operation(self._step, own)}"
        self._names.insert(0, name)
        for step, index, paired in ((pairing.b, own, pairing.back), (pairing.a, found, pairing.pairs)):
            for user in reversed(step.plan.consumers.get(index, [])):
                if step.plan.stages[user] and (user not in paired or step.call(user).is_custom):
                    is_b, other = step is pairing.b, paired.get(user)
                    self._point(*((other, user) if is_b else (user, other)))
                    only = "" if user in paired else f", which only {'B' if is_b else 'A'} has,"
                    self._title = f"{operation(step, user)}{only} changes the gradient of {result}"
                    return
        users = words.listed(operation(pairing.b, user) for user in pairing.b.plan.consumers.get(own, ()))
        self._title = f"the gradient of {result} differs"
        self._notes.append(
            f"those of all later results agree, which leaves a hook on it, or the backward of {users}"
        )

    def _tell_of_parameter(self) -> None:
        pairing = self._pairing
        for i in pairing.sizes:
            call = pairing.b.call(pairing.pairs[i])
            if [call.name] == self._names[:1] and call.operator == self._call.operator:
                self._point(i, pairing.pairs[i])
        self._title, self._notes[1] = f"the gradient of {self._some()} differs", self._sizes()
        if pairing.a.is_detailed and pairing.b.is_detailed and self._is_real:
            self._notes.append(
                "the gradients of all results agree, which leaves what `.grad` held before, a hook on the "
                "parameter, or the backward of what uses it"
            )

    def _extra_operation(self, what: str, is_write: bool) -> str:
        if self._a is not None and self._b is not None:
            return f"B computes {what} where A computes {operation(self._pairing.a, self._a)}"
        run = "A" if self._b is None else "B"
        if self._entry.role <= Role.INPUT:
            return f"only {run} uses {words.code(self._call.name or self._call.text)}"
        ours, theirs = self._pairing.times(self._step, self._index)
        if ours and theirs and not is_write:
            counts = f"{words.counted(ours, 'time')} in A and {theirs} in B"
            often = "equally often in both" if ours == theirs else counts
            self._notes.append(f"in the whole step it runs {often}")
            return f"{run} runs {what} again, where {'B' if run == 'A' else 'A'} has gone on"
        part = "the gradient of " if self._entry.role is Role.GRADIENT else ""
        return f"only {run} has {what}, which changes {part + self._some() if is_write else 'the result'}"

    def _alike(self) -> list[str | None]:
        """The parameters to which the same happened."""
        pairing, step = self._pairing, self._step
        if self._a is None or self._b is None:
            found = pairing.unpaired(step)
        else:
            least = pairing.rounding if self._is_real and self._origin.cause is not Cause.ARGUMENTS else 0.0
            found = [self._index, *(pairing.pairs[i] for i, size in pairing.sizes.items() if size > least)]
        kind = self._entry.role, self._call.operator
        alike = [at for at in sorted(found) if (step.plan.entries[at].role, step.call(at).operator) == kind]
        if self._origin.cause is Cause.BACKWARD:  # those of one pass
            alike = [at for at in alike if step.plan.entries[at].operands == self._entry.operands]
        return list(dict.fromkeys(step.call(at).name for at in alike))

    def _some(self) -> str:
        return words.listed(map(words.code, filter(None, self._names)), 2, "more parameters") or "a parameter"

    def _sizes(self) -> str:
        if self._a is not None and self._b is not None and self._origin.cause is not Cause.OPERATIONS:
            ours, theirs = self._pairing.a.plan.entries[self._a], self._entry
            if ours.shape != theirs.shape:
                return f"its shape is {words.shape(ours.shape)} in A and {words.shape(theirs.shape)} in B"
            if ours.dtype != theirs.dtype:
                types = f"{ours.dtype} in A and {theirs.dtype} in B"
                return f"the values differ {apart(self._origin.size)}, and are {types}"
        if self._origin.size == math.inf:
            return "what follows has another shape"
        return f"the values differ {apart(self._origin.size)}"

    def _name_the_batch(self) -> None:
        """Follows data to where a parameter meets it."""
        plan, index = self._step.plan, self._index
        while later := [at for at in plan.consumers.get(index, ()) if plan.stages[at]]:
            if plan.entries[later[0]].is_learned or plan.calls[later[0]].module:
                break
            index = later[0]
        if index != self._index and (name := plan.calls[index].name) and name not in self._names:
            self._names.append(name)
            where = places.describe(plan.place(index), plan.place(self._index))
            self._notes.append(f"it goes on as {words.code(name)}, from {where}")


def _given(step: Step, index: int) -> str:
    calls = (step.call(each) for each in step.plan.operands(index))
    return words.listed_code(call.name or call.text for call in calls)


def _arguments(a: str, b: str) -> str:
    ours, theirs = dict(_SETTING.findall(a)), dict(_SETTING.findall(b))
    differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    if differing:
        a, b = (", ".join(f"{name}={each[name]}" for name in differing) for each in (ours, theirs))
    first, second = (words.code(text) if text else "no constants" for text in (a, b))
    return f"it is given {first} in A and {second} in B"
