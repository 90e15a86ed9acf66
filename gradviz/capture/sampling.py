"""How often the costly looks are taken. Errors and NaN are never sampled."""

MEASURED_NODES = 300
"""Of the first passes, those after the very first are measured node by node only up to this total."""


def is_sampled_round(rounds: int) -> bool:
    """The first three rounds, then ever rarer pairs, so that updates which take turns are both seen."""
    pair = rounds // 2
    return rounds < 3 or pair in (4, 16, 64) or (pair > 0 and pair % 256 == 0)


def is_charted_step(step: int) -> bool:
    """Whether an uneventful step has its gradients' norms taken: the first 32, then two in 16."""
    return step < 32 or step % 16 < 2


def is_sampled_update(steps: int, all_moved: bool) -> bool:
    """An optimizer's first 3 steps, or up to 16 until all its parameters have moved; then ever fewer."""
    if steps < (3 if all_moved else 16):
        return True
    return steps in (8, 16, 32, 96) or steps % 64 == 0
