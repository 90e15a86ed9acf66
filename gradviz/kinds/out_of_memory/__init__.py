"""Torch ran out of memory."""
