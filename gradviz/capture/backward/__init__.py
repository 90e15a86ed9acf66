"""Watches backward passes."""

from gradviz.capture.backward.closing import Closing
from gradviz.capture.backward.log import PassLog
from gradviz.capture.backward.opening import Opening
from gradviz.capture.backward.repeats import Repeat, Repeats
from gradviz.capture.backward.running import Request, Running
