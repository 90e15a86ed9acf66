"""Looks that serve one question each, and that no other part relies on."""

from gradviz.capture.measure.failures import is_out_of_memory
from gradviz.capture.probes.census import Tallier
from gradviz.capture.probes.checkpoints import Checkpoints, Repetition
from gradviz.capture.probes.failures import Failures
from gradviz.capture.probes.losses import LossWatch
from gradviz.capture.probes.memory import MemoryWatch, exhaustion_behind
from gradviz.capture.probes.mutations import Change, MutationWatch
from gradviz.capture.probes.outliers import Outliers
from gradviz.capture.probes.retained_graphs import GraphCount
from gradviz.capture.probes.setups import Setups
from gradviz.capture.probes.steering import Steering
from gradviz.capture.probes.taps import Taps
from gradviz.capture.probes.units import Units
