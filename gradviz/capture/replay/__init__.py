"""Deep tracing: records steps, plays them again on copies, and experiments on them."""

from gradviz.capture.replay.keeper import Keeper
from gradviz.capture.replay.recorder import Recorder
from gradviz.capture.replay.recording import Recording
from gradviz.capture.replay.step import Step

__all__ = ["Keeper", "Recorder", "Recording", "Step"]
