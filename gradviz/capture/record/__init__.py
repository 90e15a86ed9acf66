"""Makes and keeps the records of calls, tensors, writes and graphs. It judges nothing."""

from gradviz.capture.record.announced import (
    MAX_PRELUDE,
    Sequel,
    is_given_graph,
    is_write,
    passes_graph_on,
)
from gradviz.capture.record.calls import Call, asks_to_write, spelled, tensors_in
from gradviz.capture.record.code import Codes
from gradviz.capture.record.graph import PassGraph, saved_by
from gradviz.capture.record.leaves import Leaves, tensors_of
from gradviz.capture.record.log import MAX_CALLS, CallLog
from gradviz.capture.record.modules import Modules
from gradviz.capture.record.optimizers import (
    Optimizers,
    describe_group,
    groups_of,
    has_moments,
    parameters_in,
)
from gradviz.capture.record.sites import Sites
from gradviz.capture.record.values import Values, Where, tensor_of
from gradviz.capture.record.walk import Node, Walk, is_freed
from gradviz.capture.record.writes import WriteLog
