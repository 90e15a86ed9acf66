"""Follows NaN and Inf back from the damage to their birth, and says why they were born."""
