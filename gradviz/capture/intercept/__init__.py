"""The mode and the hooks, which turn torch's calls into events for the parts below."""

from gradviz.capture.intercept.attributes import Exports, GradientAccess
from gradviz.capture.intercept.calls import Calls
from gradviz.capture.intercept.clipping import Clipping
from gradviz.capture.intercept.deep import DeepMode
from gradviz.capture.intercept.engine import Engine
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.inside import Inside
from gradviz.capture.intercept.layers import FastLayers
from gradviz.capture.intercept.light import Light
from gradviz.capture.intercept.methods import Methods
from gradviz.capture.intercept.mode import Handler, Mode
from gradviz.capture.intercept.optimizers import StepHooks
from gradviz.capture.intercept.relay import WarningRelay, keep_no_registries
from gradviz.capture.intercept.routes import Route
from gradviz.capture.intercept.workers import Workers
from gradviz.capture.intercept.writes import Writes
