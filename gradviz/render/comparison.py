"""The sentences of a comparison, which text and HTML share."""

from gradviz.model.comparison import Change, ComparisonData, Difference

STAGES = {
    "parameters": "before training",
    "input": "in the input",
    "forward": "in the forward pass",
    "gradient": "in the gradients",
    "update": "in the update",
}


def differences(comparison: ComparisonData) -> list[Difference]:
    return [each for each in (comparison.first, comparison.rounding) if each]


def heading(difference: Difference) -> str:
    kind = "rounding" if difference.is_rounding else "first difference"
    return f"{kind}, step {difference.step}, {STAGES[difference.stage]}"


def remarks(comparison: ComparisonData) -> list[tuple[str, str]]:
    said = [
        (run, f"{each.label}: {each.verdict}") for run, each in (("A", comparison.a), ("B", comparison.b))
    ]
    said += [(change.topic, _sentence(change)) for change in comparison.changes]
    said += (
        [("settings", f"{comparison.omitted_changes:,} more differ")] if comparison.omitted_changes else []
    )
    said += [("note", note) for note in comparison.notes]
    return said + [("not compared", limit) for limit in comparison.limits]


def _sentence(change: Change) -> str:
    shown = [f"`{name}`" for name in change.names[: 2 if change.count > 3 else 3]]
    shown += [f"{change.count - len(shown):,} more"] if change.count > len(shown) else []
    whose = f" of {' and '.join(filter(None, [', '.join(shown[:-1]), shown[-1]]))}" if shown else ""
    a, b = ("absent" if text is None else f"`{text}`" for text in (change.a, change.b))
    return f"{change.setting}{whose}: {a} in A, {b} in B"
