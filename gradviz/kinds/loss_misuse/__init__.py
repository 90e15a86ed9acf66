"""A loss was given something other than what it expects."""
