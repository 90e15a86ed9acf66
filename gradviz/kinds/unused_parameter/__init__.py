"""A trainable parameter never reaches a loss."""
