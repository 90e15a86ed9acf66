"""One operation turns the whole gradient to zero."""
