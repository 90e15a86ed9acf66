"""Hides the `comm` package, which Colab does not have."""

raise ModuleNotFoundError("No module named 'comm'", name="comm")
