"""Applies a fix's edits, and verifies a fix by running the code again in `gradviz.scratch`."""
