"""Looks that serve one question each, and that no other part relies on."""

from gradviz.capture.probes.failures import Failures
from gradviz.capture.probes.losses import LossWatch
from gradviz.capture.probes.mutations import Change, MutationWatch
from gradviz.capture.probes.retained_graphs import GraphCount
from gradviz.capture.probes.taps import Taps
