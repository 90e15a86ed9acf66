"""Training in eval mode, or evaluation in training mode."""
