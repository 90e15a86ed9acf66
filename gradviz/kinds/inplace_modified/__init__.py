"""A tensor that was saved for backward was changed in place."""
