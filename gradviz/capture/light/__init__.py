"""Watches passes and updates while a light trace rests, and no call is recorded."""

from gradviz.capture.light.births import Births
from gradviz.capture.light.gradients import GradientMarks
from gradviz.capture.light.habits import Habits
from gradviz.capture.light.passes import LightPass, LightPasses
from gradviz.capture.light.repeats import LightRepeats
from gradviz.capture.light.spoilage import Spoilage
from gradviz.capture.light.steps import LightSteps
