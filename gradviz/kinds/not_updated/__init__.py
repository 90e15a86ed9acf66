"""A parameter gets gradients and never changes."""
