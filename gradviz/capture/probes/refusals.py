"""Finds what torch's message leaves out, in the frames that an error has left behind."""

import re
from collections.abc import Iterator
from functools import partial
from operator import is_
from traceback import walk_tb

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradviz.capture.compat import api
from gradviz.capture.names import Namer, variables
from gradviz.capture.record import Codes, Values
from gradviz.model.facts import Fact
from gradviz.model.records import Site
from gradviz.model.training import NonLeafRefused, ReductionUnfinished

_WAITING = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")


def explain(error: BaseException, site: Site, codes: Codes, values: Values, namer: Namer) -> Iterator[Fact]:
    message = f"{type(error).__name__}: {error}"
    if "can't optimize a non-leaf" in message and isinstance(
        tensor := _local(error, "param", Tensor), Tensor
    ):
        yield NonLeafRefused(
            site, message, values.value_of(tensor, site), namer.names_of(partial(is_, tensor))
        )
    wrapper = _local(error, "self", DistributedDataParallel) if "finished reduction" in message else None
    if isinstance(wrapper, DistributedDataParallel):
        namer.survey()
        own = (each for module in api.modules_in(wrapper) for each in api.own_tensors(module)[0].values())
        trained = values.leaves.leaves_of(each for each in own if each.requires_grad)
        listed = _WAITING.search(message)
        positions = set(map(int, listed[1].split())) if listed else set()
        waiting = [
            leaf
            for position, (leaf, tensor) in enumerate(trained.items())
            if (position in positions if listed else tensor.grad is None)
        ]
        yield ReductionUnfinished(site, message, waiting, list(trained), codes.documents)


def _local(error: BaseException, name: str, kind: type) -> object:
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if name in frame.f_code.co_varnames]
    found = (variables.of_frame(frame).get(name) for frame in reversed(frames))
    return next((each for each in found if issubclass(type(each), kind)), None)
