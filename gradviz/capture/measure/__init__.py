"""Reads numbers off tensors, on any device, and leaves their graphs alone. It keeps no records."""
