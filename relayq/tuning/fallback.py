"""The bounds beyond which an input takes the fallback: well past all that calibration saw."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, IRModule, Node, walk
from relayq.ops import recurrent
from relayq.passes.batching import find_batch
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.attributes import BOUNDS
from relayq.passes.quantization.bounds import Bounds
from relayq.passes.quantization.layers import bodies, nested_nodes
from relayq.passes.quantization.profiling.statistics import HUGE, Statistics
from relayq.runtime.state import pairs_of
from relayq.tuning.data_split import DataSplit, never_varied

# A tenth past the range clips too little to matter. Two fifths do, however long the data's tail.
_SLACK, _MOST_SLACK = 1.1, 1.4
# Twice a peak of this share of its limit is well past it.
_LEVEL_SHARE = 0.65
# About this many values of a sample give its energy to a few percent.
_ENERGY_VALUES = 1024
# Columns get bounds of their own if one varies this much less than the whole, over enough rows.
_NARROW, _FEWEST_ROWS, _FEWEST_SAMPLES = 1 / 3, 24, 4
# A column with this share of its values at one end is sparse: its spread says little of its range.
_SPARSE_SHARE = 0.25
# A state that reaches this many times its calibrated peak has left what the scales can hold.
_STATE_SLACK = 2.0
_SQUASHING = (ops.tanh, ops.sigmoid, *recurrent.INTEGER_FORMS)


def with_bounds(calibrated: IRModule, plain: IRModule, split: DataSplit) -> IRModule:
    """Record them for each float input that a static scale depends on."""
    main = calibrated.main
    rounded = set(walk(filter(_has_static_scale, main.nodes)))
    state = {main.params[pair.input_index]: pair for pair in pairs_of(plain)}
    # What only a squashing function reads, as an LSTM's cell, may drift far and do no harm.
    squashed = {node for node in rounded if node.op in _SQUASHING}
    felt = set(walk(filter(_has_static_scale, main.nodes), squashed)) if state else rounded
    rounded -= {x for x, pair in state.items() if pair.growing_axes or x not in felt}
    indices = [i for i, x in enumerate(main.params) if x in rounded and x.dtype == "float32"]
    if not (indices and split.samples):
        return calibrated
    by_sample, seen = find_batch(plain.main).size is not None, split.profile.by_node(plain.main)
    found = []
    for index in indices:
        param = plain.main.params[index]
        if main.params[index] in state:
            found.append(_of_state(param, by_sample, seen.get(param)))
            continue
        arrays = [sample.inputs[index] for sample in split.samples]
        arrays = [x[None] for batch in arrays for x in batch] if by_sample else arrays
        found.append(measure(param, [x for x in arrays if x.size], by_sample, seen.get(param)))
    rows = [tuple(bounds) for bounds in found if bounds]
    return calibrated.with_attrs(**{BOUNDS: rows}) if rows else calibrated


def _of_state(param: Node, by_sample: bool, seen: Statistics | None) -> Bounds | None:
    """Wide and about zero: a state starts there, and a stream outlasts any calibration."""
    limit = _STATE_SLACK * max(map(abs, seen.pinned or seen.range)) if seen else 0
    zero, one = np.zeros((), np.float32), np.ones((), np.float32)
    bounds = Bounds(param.label, by_sample, zero, one, -limit, limit, math.inf, 1, 1, True)
    return bounds if 0 < limit < HUGE else None


def _has_static_scale(node: Node) -> bool:
    inner = (x for body in bodies(node) for x, _ in nested_nodes(body))
    return any(map(fake_quant.static_qparams_of, (node, *inner)))


def measure(
    param: Node, samples: Sequence[Array], by_sample: bool, seen: Statistics | None
) -> Bounds | None:
    """None for an input that stood still. `seen` covers the data that `samples` were drawn from."""
    values = np.concatenate([x.ravel() for x in samples] or [np.zeros(0)])
    ordinary = values[np.abs(values) < HUGE]
    is_still = never_varied(samples)
    if is_still or not ordinary.size or not 1 / HUGE < ordinary.std(dtype=np.float64) < HUGE**0.5:
        return None
    has_masks, ends = ordinary.size < values.size, (ordinary.min(), ordinary.max())
    centre, spread = ordinary.mean(dtype=np.float64), ordinary.std(dtype=np.float64)
    has_columns = not has_masks and len(samples) >= _FEWEST_SAMPLES
    whole = np.asarray(centre), np.asarray(spread), ordinary.size
    centres, spreads, rows = (has_columns and _columns(param, samples, centre, spread)) or whole
    centres, gains = np.asarray(centres, np.float32), np.asarray(1 / spreads, np.float32)

    shortest = min(x.size for x in samples)
    step = _step(shortest, samples[0].shape)
    figures, levels = [], []
    for x in samples:
        z = ((np.where(np.abs(x) < HUGE, x, centres) - centres) * gains).astype(np.float64).ravel()
        figures.append((-z.min(), z.max(), np.sqrt(np.square(z[::step]).mean())))
        levels.append(z.mean())
    tops, medians, count = np.max(figures, 0), np.median(figures, 0), len(samples)
    # The fewer the samples, and the more they differ, the further the next may be from them.
    tail = tops + (tops - medians) * (1 + 12 / count)
    limits = np.clip(tail, tops * (_SLACK + 1.5 / count), tops * (_MOST_SLACK + 8 / count))
    limits += np.std(levels) * 12 / count**1.25
    limits *= 1 + 4 / rows  # a column's spread was fitted to these very values
    if seen is not None:
        low, high = seen.pinned or (seen.low, seen.high)
        wider = np.maximum(
            [(centre - low) / (centre - ends[0]), (high - centre) / (ends[1] - centre)], 1
        )
        limits = np.maximum(limits, tops * _SLACK * [*wider, wider.max()])
    below, above, rms = limits.tolist()
    # The energy of a mask says only how much of it is set.
    # Where peaks keep close to one level, as in pictures, they show a louder input by themselves.
    has_level_peaks = (medians[:2] > _LEVEL_SHARE * limits[:2]).any()
    if has_level_peaks or has_masks or not rms or np.isin(ordinary, ends).all():
        rms = math.inf
    fewest, is_whole = -(-shortest // step), not np.isnan(values).any()
    return Bounds(
        param.label, by_sample, centres, gains, -below, above, rms, step, fewest, is_whole
    )


def _columns(
    param: Node, samples: Sequence[Array], centre: float, spread: float
) -> tuple[Array, Array, int] | None:
    """Centres, spreads and the number of rows, along the axis whose indices differ most."""
    best, found = 0.0, None
    for axis in range(param.rank > 1, param.rank):
        size = samples[0].shape[axis]
        if size < 2 or param.shape[axis] != size:
            continue
        table = np.concatenate([np.moveaxis(x, axis, 0).reshape(size, -1) for x in samples], 1)
        at_ends = [(table == end[:, None]).mean(1) for end in (table.min(1), table.max(1))]
        own = table.std(1, np.float64)
        is_dense = (np.maximum(*at_ends) < _SPARSE_SHARE) & (own > 1 / HUGE)
        spreads = np.where(is_dense, own, spread)
        gain = np.log(spread / spreads).mean()
        if table.shape[1] >= _FEWEST_ROWS and spreads.min() < _NARROW * spread and gain > best:
            shape = (size, *[1] * (param.rank - axis - 1))
            centres = np.where(is_dense, table.mean(1, np.float64), centre)
            best, found = gain, (centres.reshape(shape), spreads.reshape(shape), table.shape[1])
    return found


def _step(size: int, shape: Sequence[int]) -> int:
    """One that shares no factor with an axis, so that it meets every column."""
    step = max(size // _ENERGY_VALUES, 1)
    while math.gcd(step, math.prod(shape)) > 1:
        step += 1
    return step
