"""Backward reached a graph that was already freed."""
