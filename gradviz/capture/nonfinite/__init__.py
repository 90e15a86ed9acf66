"""Follows NaN and Inf from birth to damage. Nothing else sets a record's `taint`."""

from gradviz.capture.nonfinite.backward import BackwardCheck, Flow
from gradviz.capture.nonfinite.damage import DamageWatch
from gradviz.capture.nonfinite.derivatives import Derivatives
from gradviz.capture.nonfinite.forward import ForwardCheck
from gradviz.capture.nonfinite.late import LateCheck
from gradviz.capture.nonfinite.operands import OperandCheck
from gradviz.capture.nonfinite.parameters import ParameterCheck
from gradviz.capture.nonfinite.taints import Taints
from gradviz.capture.nonfinite.transforms import TransformWatch
