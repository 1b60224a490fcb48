"""From ranges to scales. Every scale is made here, and every one is positive and finite."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.ops.bounds import INT32_MAX
from relayq.ops.formats import code_range
from relayq.passes.quantization.config import QConfig

Range = tuple[float, float]

# A scale and its reciprocal both stay normal float32 numbers.
_SMALLEST_SCALE = 2.0**-120
_LARGEST_VALUE = 2.0**126
# Lets a scale that is a power of two, up to float32's rounding, count as one.
TOLERANCE = 1 - 1e-6
_CHUNK = 1 << 17  # weights at a time, so that the passes over them stay in cache


class Grid(NamedTuple):
    """The values of an activation: `(code - zero_point) * scale`, for codes within `bounds`."""

    scale: float
    zero_point: int
    bounds: tuple[int, int] = (0, 255)
    dtype: str = "uint8"

    @property
    def range(self) -> Range:
        low, high = ((code - self.zero_point) * self.scale for code in self.bounds)
        return low, high

    def encode(self, values: Any) -> Array:
        """The nearest codes. NaN counts as 0, as in `qnn.quantize`."""
        steps = np.nan_to_num(np.asarray(values, np.float64) / self.scale)
        return np.asarray(np.clip(np.rint(steps) + self.zero_point, *self.bounds), self.dtype)


def power2_above(x: Any) -> Any:
    return np.exp2(np.ceil(np.log2(np.asarray(x, np.float64) * TOLERANCE)))


def scale_for(extent: Any, steps: int, power2: bool) -> Array:
    """The float32 scale at which `steps` steps cover `extent`, whatever that is."""
    finite = np.minimum(np.nan_to_num(np.asarray(extent, np.float64)), _LARGEST_VALUE)
    scale = np.maximum(finite / steps, _SMALLEST_SCALE)
    return np.asarray(power2_above(scale) if power2 else scale, np.float32)


def activation_grids(low: Any, high: Any, config: QConfig) -> tuple[Array, Array]:
    """The scale and zero point for each range. Zero always has a code of its own."""
    low = np.clip(np.nan_to_num(np.asarray(low, np.float64)), -_LARGEST_VALUE, 0)
    high = np.clip(np.nan_to_num(np.asarray(high, np.float64)), 0, _LARGEST_VALUE)
    # A tensor that was always zero may not stay so: leave it room for ordinary values.
    high = np.where(high > low, high, 1.0)
    steps = 2**config.byte_bits - 1
    if config.symmetric:
        scale = scale_for(np.maximum(-low, high), steps // 2, config.power2_activations)
        return scale, np.full(scale.shape, 128)
    scale = scale_for(high - low, steps, config.power2_activations)
    return scale, np.rint(-low / (high - low) * steps)


def code_bounds(config: QConfig, symmetric: bool) -> tuple[int, int]:
    codes = 2**config.byte_bits
    first = 128 - codes // 2 if symmetric else 0
    return first, first + codes - 1


def activation_grid(limits: Range, config: QConfig) -> Grid:
    scale, zero_point = activation_grids(*limits, config)
    return Grid(float(scale), int(zero_point), code_bounds(config, config.symmetric))


def global_grid(config: QConfig) -> Grid:
    """Relay's grid for every tensor: signed, with a step of `global_scale / 2**(bits - 1)`."""
    scale = scale_for(config.global_scale, 2 ** (config.byte_bits - 1), config.power2_activations)
    return Grid(float(scale), 128, code_bounds(config, symmetric=True))


def wide_grid(limits: Range, largest_code: int, config: QConfig) -> Grid:
    """int16 has bits to spare, so it spends one on having no zero point."""
    scale = scale_for(max(-limits[0], limits[1]) or 1.0, largest_code, config.power2_activations)
    return Grid(float(scale), 0, (-largest_code, largest_code), "int16")


def largest_wide_code(weight: Array, config: QConfig) -> int:
    """One less than a power of two, at which these weights' sums still fit int32."""
    steps = np.abs(weight / weight_scales(weight, config, config.per_channel))
    # Rounding, with error feedback or not, adds less than 1 to a code on average.
    reach = (steps.reshape(len(weight), -1) + 1).sum(1, np.float64).max()
    return min(2 ** max(int(np.log2(INT32_MAX / reach)), 1) - 1, code_range("int16")[1])


def weight_limit(config: QConfig) -> int:
    return int(2 ** (config.nbit_weight - 1) - 1)


def weight_scales(weight: Array, config: QConfig, per_channel: bool) -> Array:
    """One scale, or one for each index of axis 0, shaped to broadcast against the weight."""
    axes = tuple(range(1, weight.ndim)) if per_channel else None
    highest = weight.max(axes, keepdims=per_channel, initial=0)
    lowest = weight.min(axes, keepdims=per_channel, initial=0)
    return scale_for(np.maximum(highest, -lowest), weight_limit(config), config.power2_weights)


def round_weights(weight: Array, scale: Array, limit: int) -> Array:
    """int8 codes, rounded just as `simulated_quantize` does it."""
    reciprocal = 1 / np.asarray(scale, np.float32).reshape(-1, *(1,) * (weight.ndim - 1))
    reciprocal = np.broadcast_to(reciprocal, (len(weight), *reciprocal.shape[1:]))
    codes = np.empty(weight.shape, np.int8)
    count = max(_CHUNK // max(weight[:1].size, 1), 1)
    for part in (slice(start, start + count) for start in range(0, len(weight), count)):
        steps = weight[part] * reciprocal[part]
        codes[part] = np.clip(np.rint(steps, out=steps), -limit, limit, out=steps)
    return codes
