"""Gradients that are cleared before the step that they were computed for."""
