"""Takes a small fingerprint of each tensor of a deep trace, by which two runs can be compared."""

from gradviz.capture.fingerprints.printer import Printer

__all__ = ["Printer"]
