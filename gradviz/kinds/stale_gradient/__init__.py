"""A step applies gradients that were not computed for it."""
