"""From ranges to scales. Every scale is made here, and every one is positive and finite."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from relayq.ir import Array
from relayq.passes.quantization.config import QConfig

Range = tuple[float, float]

# A scale and its reciprocal both stay normal float32 numbers.
_SMALLEST_SCALE = 2.0**-120
_LARGEST_VALUE = 2.0**126
# Lets a scale that is a power of two, up to float32's rounding, count as one.
TOLERANCE = 1 - 1e-6


class QParams(NamedTuple):
    """Quantization parameters: a code within `bounds` stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    bounds: tuple[int, int] = (0, 255)
    dtype: str = "uint8"

    @property
    def range(self) -> Range:
        low, high = ((code - self.zero_point) * self.scale for code in self.bounds)
        return low, high

    @property
    def bits(self) -> int:
        return (self.bounds[1] - self.bounds[0]).bit_length()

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


def scales_and_zero_points(low: Any, high: Any, config: QConfig) -> tuple[Array, Array]:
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


def activation_qparams(limits: Range, config: QConfig) -> QParams:
    scale, zero_point = scales_and_zero_points(*limits, config)
    return QParams(float(scale), int(zero_point), code_bounds(config, config.symmetric))


def global_qparams(config: QConfig) -> QParams:
    """Relay's for every tensor: signed, with a step of `global_scale / 2**(bits - 1)`."""
    scale = scale_for(config.global_scale, 2 ** (config.byte_bits - 1), config.power2_activations)
    return QParams(float(scale), 128, code_bounds(config, symmetric=True))


def wide_qparams(limits: Range, largest_code: int, config: QConfig) -> QParams:
    """int16 has bits to spare, so it spends one on having no zero point."""
    scale = scale_for(max(-limits[0], limits[1]) or 1.0, largest_code, config.power2_activations)
    return QParams(float(scale), 0, (-largest_code, largest_code), "int16")
