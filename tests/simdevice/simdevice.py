"""Importing this gives torch the devices sim:0 and sim:1. It needs sim.cpp built beside it."""

import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.nn.parallel import comm
from torch.utils.backend_registration import _DummyBackendModule

_lib = ctypes.CDLL(str(Path(__file__).with_name("libsim.so")))
live, peak, limit, waits, races, broken, no_double = (
    ctypes.c_long.in_dll(_lib, "sim_" + name)
    for name in "live peak limit waits races broken no_double".split()
)
"""`races` counts the reads of what another stream wrote, and this one has not waited for."""


def reset():
    for each in (limit, races, broken, no_double):
        each.value = 0


@contextmanager
def observed(observer):
    """Calls `observer(is_wait, frame)` at each allocation and wait. A true result refuses the allocation."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
    def callback(is_wait):
        frame = sys._getframe().f_back
        while frame is not None and frame.f_globals is globals():
            frame = frame.f_back
        return bool(observer(bool(is_wait), frame))

    slot = ctypes.c_void_p.in_dll(_lib, "sim_observer")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = None


class _Module(_DummyBackendModule):
    def _lazy_init(self):
        """Without it, torch 2.11 takes the device for unused, and does not synchronize it."""

    def device_count(self):
        return 2

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def current_device(self):
        return torch.accelerator.current_device_index()

    def device(self, index):
        return torch.accelerator.device_index(getattr(index, "index", index))


torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _Module())
aten, _impls = torch.ops.aten, torch.library.Library("aten", "IMPL")


def _via_cpu(op):
    def run(*args, **kwargs):
        device = args[0].device
        _lib.sim_enter_kernel(1)
        try:
            given = [a.cpu() if isinstance(a, torch.Tensor) else a for a in args]
        finally:
            _lib.sim_enter_kernel(-1)
        out = op(*given, **kwargs)
        return (
            out.to(device)
            if isinstance(out, torch.Tensor)
            else tuple(o if o is None else o.to(device) for o in out)
        )

    return run


def _conv_backward(grad, x, weight, stride, padding, dilation, transposed, out_padding, groups, mask):
    return aten.convolution_backward(
        grad, x, weight, [grad.shape[1]], stride, padding, dilation, transposed, out_padding, groups, mask
    )


def _lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    i, f, g, o = (gates if input_bias is None else gates + input_bias + hidden_bias).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1).detach()


def _gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    ir, iz, inn = (input_gates if input_bias is None else input_gates + input_bias).chunk(3, 1)
    hr, hz, hn = (hidden_gates if hidden_bias is None else hidden_gates + hidden_bias).chunk(3, 1)
    new = (inn + (ir + hr).sigmoid() * hn).tanh()
    return new + (iz + hz).sigmoid() * (hx - new), hx.detach()


def _asserting(op, operands=1):
    """Like CUDA's kernels: a call that the CPU refuses returns as usual, and every later call raises."""

    def run(*args, **kwargs):
        failures = []

        def on_host(*args, **kwargs):
            try:
                return op(*args, **kwargs)
            except RuntimeError as failure:
                failures.append(type(failure))
                return op(*(torch.ones_like(a) for a in args[:operands]), *args[operands:], **kwargs)

        result = _via_cpu(on_host)(*args, **kwargs)
        broken.value = len(failures)
        return result

    return run


def _draw_into(target, chances, **options):
    drawn = torch.bernoulli(chances.expand_as(target), **options)
    return target if broken.value else target.copy_(drawn)


_impls.impl("binary_cross_entropy", _asserting(aten.binary_cross_entropy, 2), "PrivateUse1")
_impls.impl("multinomial", _asserting(aten.multinomial), "PrivateUse1")
_impls.impl("poisson", _asserting(aten.poisson), "PrivateUse1")
_impls.impl("bernoulli", _asserting(aten.bernoulli), "PrivateUse1")
_impls.impl("bernoulli_.Tensor", _draw_into, "PrivateUse1")
_impls.impl("convolution_overrideable", _via_cpu(aten.convolution), "PrivateUse1")
_impls.impl("convolution_backward_overrideable", _via_cpu(_conv_backward), "PrivateUse1")
_impls.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_impls.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
for _name in ("mse_loss", "smooth_l1_loss"):  # their CPU kernels resize `out`, which warns
    _impls.impl(_name, _via_cpu(getattr(aten, _name)), "PrivateUse1")
_impls.impl(
    "_copy_from_and_resize", lambda source, to: to.resize_(source.shape).copy_(source), "CPU"
)  # the fallback asks for it


def _unseen(function):
    """Torch has these in C++, for CUDA alone, and no mode sees into them."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return run


@_unseen
def _scatter(tensor, devices, sizes=None, dim=0, streams=None):
    shares = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return tuple(share.to(f"sim:{index}") for share, index in zip(shares, devices, strict=False))


@_unseen
def _gather(tensors, dim, destination):
    return torch.cat([each.to(f"sim:{destination}") for each in tensors], dim)


@_unseen
def _broadcast(tensors, devices):
    return [[each.to(f"sim:{index}") for each in tensors] for index in devices]


@_unseen
def _reduce(copies, destination):
    return tuple(sum(each.to(f"sim:{destination}") for each in own) for own in zip(*copies, strict=True))


comm.scatter, comm.gather = _scatter, _gather
comm.broadcast_coalesced, comm.reduce_add_coalesced = _broadcast, _reduce
