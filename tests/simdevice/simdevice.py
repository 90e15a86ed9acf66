"""Importing this gives torch the devices sim:0 and sim:1. It needs sim.cpp built beside it."""

import ctypes
from pathlib import Path

import torch
from torch.utils.backend_registration import _DummyBackendModule

_lib = ctypes.CDLL(str(Path(__file__).with_name("libsim.so")))
live, peak, limit, waits, broken, no_double = (
    ctypes.c_long.in_dll(_lib, "sim_" + name) for name in "live peak limit waits broken no_double".split()
)


class _Module(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, index):
        return torch.accelerator.device_index(getattr(index, "index", index))


torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _Module())
aten, _impls = torch.ops.aten, torch.library.Library("aten", "IMPL")


def _via_cpu(op):
    def run(*args):
        device = args[0].device
        out = op(*(a.cpu() if isinstance(a, torch.Tensor) else a for a in args))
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


def _bce(p, *rest):
    """Like CUDA's kernel: a value outside [0, 1] returns as usual, and every later call raises."""
    is_valid = []

    def clamped(p, *rest):
        is_valid.append(bool(((p >= 0) & (p <= 1)).all()))
        return aten.binary_cross_entropy(p.nan_to_num().clamp(0, 1), *rest)

    loss = _via_cpu(clamped)(p, *rest)
    broken.value = not is_valid[0]
    return loss


_impls.impl("binary_cross_entropy", _bce, "PrivateUse1")
_impls.impl("convolution_overrideable", _via_cpu(aten.convolution), "PrivateUse1")
_impls.impl("convolution_backward_overrideable", _via_cpu(_conv_backward), "PrivateUse1")
_impls.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_impls.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
for _name in ("mse_loss", "smooth_l1_loss"):  # their CPU kernels resize `out`, which warns
    _impls.impl(_name, _via_cpu(getattr(aten, _name)), "PrivateUse1")
_impls.impl(
    "_copy_from_and_resize", lambda source, to: to.resize_(source.shape).copy_(source), "CPU"
)  # the fallback asks for it
