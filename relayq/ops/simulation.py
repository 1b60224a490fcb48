"""Float operators that mark where a graph will be integer, and round as it will."""

from typing import Any

from relayq.ir import TensorType
from relayq.ir.types import broadcast_shapes, require, require_dtype
from relayq.ops.elementwise import binary, elementwise
from relayq.ops.formats import PRECISIONS, code_range

KINDS = ("activation", "weight")


def _simulated_type(
    x: TensorType,
    scale: TensorType,
    zero_point: TensorType,
    *,
    kind: str = "activation",
    bounds: tuple[int, int] = (0, 255),
) -> TensorType:
    """Round to the nearest code within `bounds`, and give the value that the code stands for."""
    require_dtype(x, "float32")
    require_dtype(scale, "float32")
    require_dtype(zero_point, *PRECISIONS)
    require(kind in KINDS, f"the kind {kind!r} is not one of {', '.join(KINDS)}")
    lowest, highest = (-127, 127) if kind == "weight" else code_range(zero_point.dtype)
    inside = lowest <= bounds[0] <= bounds[1] <= highest
    require(inside, f"the bounds {list(bounds)} are not within {lowest} to {highest}")
    return x.with_shape(broadcast_shapes(x.shape, scale.shape, zero_point.shape))


def _simulate(
    m: Any, x: Any, scale: Any, zero_point: Any, *, kind: str, bounds: tuple[int, int]
) -> Any:
    steps = x * (1 / scale)
    zero = m.cast(zero_point, "float32")
    code = m.rint(m.where(m.isnan(steps), 0, steps)) + zero
    return (m.minimum(m.maximum(code, bounds[0]), bounds[1]) - zero) * scale


def _same_type(x: TensorType) -> TensorType:
    return x


simulated_quantize = elementwise("simulated_quantize", _simulate, _simulated_type)
# Changes no value. Its reader runs in float, even where it has an integer form.
simulated_dequantize = elementwise("simulated_dequantize", lambda m, x: x, _same_type)
# Adds a constant that cancels the mean error of a layer's rounded weights.
bias_correction = binary("bias_correction", lambda m, x, correction: x + correction, ("float32",))
# Puts in place of some weights the values that they round to, which need not be the nearest.
chosen_rounding = binary("chosen_rounding", lambda m, weight, rounded: rounded, ("float32",))

# Taking these away leaves the float graph: each stands for its first input.
SIMULATED_OPS = (simulated_quantize, simulated_dequantize, bias_correction, chosen_rounding)
