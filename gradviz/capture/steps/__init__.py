"""Follows gradients from the pass that makes them to the update that uses them, and sums each step up."""

from gradviz.capture.steps.by_hand import ByHand
from gradviz.capture.steps.gradients import Gradients
from gradviz.capture.steps.optimizers import StepWatch
from gradviz.capture.steps.rounds import Rounds
from gradviz.capture.steps.summaries import Summaries
