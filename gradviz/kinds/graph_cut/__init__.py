"""A loss, a term or a parameter has lost its gradient path."""
