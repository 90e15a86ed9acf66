"""Finds what the user calls a tensor, a module or an optimizer."""

from gradviz.capture.names.namer import Namer
from gradviz.capture.names.variables import Found
