"""From float weights to int8 codes, which may be multiples of 4-bit ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Node
from relayq.ops import int4
from relayq.ops.bounds import INT32_MAX
from relayq.ops.int4 import Groups
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.scales import scale_for
from relayq.passes.quantization.traits import is_depthwise
from relayq.passes.simplification.matching import constant

_CHUNK = 1 << 17  # weights at a time, so that the passes over them stay in cache
# A group's ends may be clipped by this much of a step, which the others' finer steps repay.
_CLIPPED_STEPS = 0.3
# Two products of this and a code of 255 fit 16 bits.
UNSATURATING = 64


class Grouped(NamedTuple):
    """The scales of weights that had four bits in their file."""

    shape: tuple[int, ...]
    scale: Array  # broadcasting against them along axis 0
    groups: Groups


class Weights(NamedTuple):
    """Float weights, and how they are to be rounded."""

    stored: Array  # the values, or codes that were chosen for them
    scale: Array  # with no axes, or broadcasting against the values along axis 0
    bounds: tuple[int, int]  # of a code, before any multiplier
    groups: Groups | None = None
    step: Array | None = None  # the scale of chosen codes

    @property
    def values(self) -> Array:
        return self.stored if self.step is None else self.stored * self.step

    def codes(self, scale: Array | None = None) -> Array:
        """int8, at the weights' own scale or at another, as `simulated_quantize` rounds them."""
        scale = self.scale if scale is None else scale
        if self.step is not None and (self.step.ravel() == scale.ravel()).all():
            return self.stored
        values, codes = self.values, np.empty(self.stored.shape, np.int8)
        scale = np.asarray(scale, np.float32).reshape(-1, *(1,) * (values.ndim - 1))
        scale = np.broadcast_to(scale, (len(values), *scale.shape[1:]))
        for part in _parts(values):
            multipliers = self.groups.of(part).spread(values[part].shape) if self.groups else 1
            steps = values[part] * (1 / (scale[part] * multipliers))
            codes[part] = np.clip(np.rint(steps, out=steps), *self.bounds, out=steps)
            codes[part] *= multipliers
        return codes

    def node(self, codes: Array) -> Node:
        """Codes of these weights, as an integer layer reads them."""
        return int4.packed(codes, self.groups) if self.groups else constant(codes, "int8")


def fitted(values: Array, reader: Node, config: QConfig, is_int4: bool = False) -> Weights:
    """For a layer or a table: with one scale, or with one for each index of axis 0."""
    per_channel = config.per_channel or reader.op is ops.take
    axes = tuple(range(1, values.ndim)) if per_channel else None
    highest = values.max(axes, keepdims=per_channel, initial=0)
    extent = np.maximum(highest, -values.min(axes, keepdims=per_channel, initial=0))
    (low, high), size = int4.BOUNDS, config.weight_group
    if not is_int4:
        limit = 127 if config.packs_weights else 2 ** (config.nbit_weight - 1) - 1
        if config.for_onnx and adds_pairs(reader):
            limit = min(limit, UNSATURATING)
        return Weights(values, scale_for(extent, limit, config.power2_weights), (-limit, limit))
    scale = scale_for(extent, -low * int4.MOST_MULTIPLIER if size else high, config.power2_weights)
    if not size:
        whole = Groups(np.ones((len(values), 1), np.int8), values[0].size)
        return Weights(values, scale, (-high, high), whole)
    filters = values.reshape(len(values), -1)
    scales = np.broadcast_to(scale.reshape(-1, 1), (len(values), 1))
    parts = [_multipliers(filters[part], scales[part], size) for part in _parts(values)]
    return Weights(values, scale, (low, high), Groups(np.concatenate(parts), size))


def adds_pairs(layer: Node) -> bool:
    """Whether other runtimes, on x86 without VNNI, add each two of its products in 16 bits."""
    has_own_kernel = is_depthwise(layer) and layer.inputs[1].shape[0] == layer.attrs["groups"]
    return layer.op is not ops.take and not has_own_kernel


def _multipliers(filters: Array, scales: Array, size: int) -> Array:
    """A negative one gives the spare code, -8, to a group's positive end."""
    padded = np.pad(filters, [(0, 0), (0, -filters.shape[1] % size)])
    by_place = np.ascontiguousarray(padded.reshape(-1, size).T)  # NumPy reduces axis 0 quickest
    up, down = (x.reshape(len(filters), -1) / scales for x in (by_place.max(0), -by_place.min(0)))
    far, near = (abs(end) + _CLIPPED_STEPS for end in int4.BOUNDS)
    needed = np.maximum(np.maximum(up, down) / far, np.minimum(up, down) / near)
    # A small one is rounded up, since the next below would clip much.
    whole = np.clip(np.maximum(np.rint(needed), np.ceil(0.9 * needed)), 1, int4.MOST_MULTIPLIER)
    return np.asarray(np.where(up > down, -whole, whole), np.int8)


def _parts(values: Array) -> list[slice]:
    count = max(_CHUNK // max(values[:1].size, 1), 1)
    return [slice(start, start + count) for start in range(0, len(values), count)]


def largest_wide_code(layer: Node, config: QConfig, bits: int) -> int:
    """One less than a power of two, at which a layer's sums with int16 still fit int32."""
    values = layer.inputs[1].value
    scale = fitted(values, layer, config).scale.ravel()
    parts = (np.abs(values[part]).reshape(-1, values[0].size) for part in _parts(values))
    sums = np.concatenate([part.sum(1, np.float64) for part in parts])
    # Rounding, with error feedback or not, adds less than 1 to a code on average.
    reach = (sums / scale).max() + values[0].size
    return (1 << min(max(int(np.log2(INT32_MAX / reach)), 1), bits - 1)) - 1
