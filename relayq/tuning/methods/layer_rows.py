"""What layers multiply by their weights: rows drawn from a profile's samples, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, Node, fixed
from relayq.ir.rewriting import specialize_attr
from relayq.ops.windows import window_axes
from relayq.passes.quantization.layers import channel_axis
from relayq.passes.quantization.profiling.profile import Sample
from relayq.tuning.incremental import IncrementalRunner, weight_bytes
from relayq.tuning.running import input_sizes

# Layers whose rows would not fit this together wait for a later part of the run.
_BYTES = 128 << 20
_VALUE_BYTES = 2
_ODD_SHARE = 1 / 2
_HELD_OUT_SHARE = 1 / 6
_FEWEST_HELD_OUT = 16
# A row with a larger value is masked or broken, and its products would overflow float32.
_LARGEST = 2.0**40


class LayerRows(NamedTuple):
    """Rows are of channels * taps values, in the order of a flattened weight."""

    fitting: Array
    held_out: Array  # from the last samples, which `fitting` does not draw on
    # The least and greatest value to expect of each channel: a few rows miss the rare peaks.
    ends: Array


def row_length(layer: Node) -> int:
    return math.prod(fixed(layer.inputs[1].shape[1:])) * int(layer.attrs.get("groups", 1))


def draw_rows(
    function: Function, wanted: Mapping[Node, int], samples: Sequence[Sample]
) -> Iterator[tuple[Node, LayerRows]]:
    """Up to the wanted number of rows for each layer of a float function that has enough."""
    runner = IncrementalRunner(function, [sample.inputs for sample in samples])
    batch: dict[Node, int] = {}
    used = 0
    for layer, count in wanted.items() if samples else ():
        size = max(_VALUE_BYTES * count * row_length(layer), weight_bytes(layer.inputs))
        if batch and used + size > _BYTES:
            yield from _draw(runner, function, batch, samples)
            batch, used = {}, 0
        batch[layer] = count
        used += size
    if batch:
        yield from _draw(runner, function, batch, samples)


def _draw(
    runner: IncrementalRunner,
    function: Function,
    wanted: Mapping[Node, int],
    samples: Sequence[Sample],
) -> Iterator[tuple[Node, LayerRows]]:
    drawn: dict[Node, list[Array]] = {layer: [] for layer in wanted}
    # A generator for each layer, so that its rows do not depend on which others are wanted.
    generators = {layer: np.random.default_rng(0) for layer in wanted}
    ends: dict[Node, list[Array]] = {layer: [] for layer in wanted}
    shown = runner.show([layer.inputs[0] for layer in wanted])
    for sample, values in zip(samples, shown, strict=True):
        sizes = input_sizes(function.params, sample.inputs)
        for layer, count in wanted.items():
            x, each = values[layer.inputs[0]], math.ceil(count / len(samples))
            if not x.size:
                continue
            rng = generators[layer]
            ends[layer].append(_channel_ends(np.moveaxis(x, channel_axis(layer), -1)))
            if layer.op is ops.conv:
                drawn[layer].append(_windows(layer, x, sizes, each, rng))
            else:
                drawn[layer].append(_packed(_telling_rows(x.reshape(-1, x.shape[-1]), each, rng)))
    for layer in wanted:
        if parts := drawn.pop(layer):
            rows = _unpacked(np.concatenate(parts))
            ordinary = np.maximum(rows.max(1), -rows.min(1)) < _LARGEST
            rows = rows if ordinary.all() else rows[ordinary]
            if (held_out := int(len(rows) * _HELD_OUT_SHARE)) >= _FEWEST_HELD_OUT:
                widest = _expected_ends(np.array(ends[layer]))
                yield layer, LayerRows(rows[:-held_out], rows[-held_out:], widest)


def _expected_ends(by_sample: Array) -> Array:
    """A channel whose peak still grew with the last samples will grow on, up to the tensor's."""
    seen, peaks = _channel_ends(by_sample), np.abs(by_sample).max(1)
    quarters = np.median([peaks[start::4].max(0) for start in range(min(len(peaks), 4))], 0)
    with np.errstate(all="ignore"):
        grown = seen * np.square(peaks.max(0) / quarters)
    whole = np.array([[seen.min()], [seen.max()]])
    return np.asarray(np.where(quarters > 0, np.clip(grown, *whole), whole))


def _channel_ends(channels_last: Array) -> Array:
    x = channels_last.reshape(-1, channels_last.shape[-1])
    ends = np.stack([x.min(0), x.max(0)])
    is_ordinary = (np.abs(ends) < _LARGEST).all()
    return ends if is_ordinary else _channel_ends(np.where(np.abs(x) < _LARGEST, x, 0))


def _packed(rows: Array) -> Array:
    """The upper half of each float32. Eight significant bits are plenty for statistics."""
    return np.asarray(rows.view(np.uint32) >> 16, np.uint16)


def _unpacked(halves: Array) -> Array:
    return np.asarray(np.left_shift(halves, 16, dtype=np.uint32).view(np.float32))


def _telling_rows(x: Array, count: int, rng: np.random.Generator) -> Array:
    """Some at random, and those furthest from the mean: a transformer leans on a few odd tokens."""
    if count >= len(x):
        return x
    with np.errstate(all="ignore"):
        centred = x - x.mean(0)
        by_oddness = np.argsort(-np.einsum("ij,ij->i", centred, centred), kind="stable")
    odd, others = np.split(by_oddness, [int(count * _ODD_SHARE)])
    return x[np.sort(np.concatenate([odd, others[_choose(len(others), count - len(odd), rng)]]))]


def _choose(available: int, count: int, rng: np.random.Generator) -> Array:
    if count >= available:
        return np.arange(available)
    return np.sort(rng.choice(available, count, replace=False))


def _windows(
    layer: Node, x: Array, sizes: Mapping[str, int], count: int, rng: np.random.Generator
) -> Array:
    """What a convolution's filters meet at some of its positions, padding included, packed."""
    attrs = {**layer.attrs, "padding": specialize_attr(layer.attrs["padding"], sizes)}
    axes = window_axes(layer.inputs[1].shape[2:], **attrs)
    if not all(isinstance(end, int) for axis in axes for end in (axis.before, axis.after)):
        return np.zeros((0, row_length(layer)), np.uint16)  # its padding depends on values
    x = np.moveaxis(x, channel_axis(layer), 1)
    counts = (len(x), *fixed(a.positions(n) for a, n in zip(axes, x.shape[2:], strict=True)))
    batch, *positions = np.unravel_index(_choose(math.prod(counts), count, rng), counts)
    taps = np.indices([axis.taps for axis in axes]).reshape(len(axes), -1)
    inside, places = np.ones((len(batch), taps.shape[1]), bool), []
    for axis, size, position, tap in zip(axes, x.shape[2:], positions, taps, strict=True):
        place = position[:, None] * axis.stride + tap * axis.dilation - fixed([axis.before])[0]
        inside &= (place >= 0) & (place < size)
        places.append(np.minimum(np.maximum(place, 0), size - 1))
    met = _packed(np.moveaxis(x, 1, -1)[(batch[:, None], *places)])  # (rows, taps, channels)
    met[~inside] = 0
    return met.swapaxes(1, 2).reshape(len(batch), row_length(layer))
