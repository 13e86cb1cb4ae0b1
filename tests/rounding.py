"""References for int8 and bf16. An engine's error depends on the CPU, so no test compares it with a fixed number.

A test runs the plain model under `simulate_rounding`, and allows the engine a few times the error that this gives.
"""

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# Two ways of rounding give errors of one size, and not equal ones. A wrong network is off by far more than this.
MARGIN = 3


class SimulatedInt8(TorchFunctionMode):
    """Textbook int8 in linear and convolution layers, computed in float32.

    Activations have 8 bits and one range for each tensor. Weights have a scale for each output channel, and 7 bits, as
    on a CPU without VNNI. No CPU rounds more coarsely.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (F.linear, F.conv2d):
            inputs, weight, *others = args
            input_scale = (inputs.max() - inputs.min()) / 255
            weight_scales = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / 64
            args = (_round_to(inputs, input_scale), _round_to(weight, weight_scales), *others)
        return func(*args, **(kwargs or {}))


def _round_to(values, scale):
    scale = scale.clamp(min=1e-12)
    return (values / scale).round() * scale


def simulate_rounding(precision):
    return {"int8": SimulatedInt8(), "bf16": torch.autocast("cpu", torch.bfloat16)}[precision]


@torch.no_grad()
def assert_only_rounded(found, run_plain, precision):
    """`found` differs from `run_plain()` by about as much as rounding to `precision` explains."""
    expected = run_plain()
    with simulate_rounding(precision):
        reference = run_plain()
    error = float((found - expected).norm())
    reference_error = float((reference.float() - expected).norm())
    assert error > reference_error / 100, f"nothing was computed in {precision}"
    assert error < MARGIN * reference_error, f"{error=:.3g}, where rounding explains {reference_error:.3g}"
