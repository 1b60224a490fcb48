"""Gathering a profile: one pass over a dataset with the compiled float graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.errors import Error
from relayq.ir import Array, Function, Node, TensorType
from relayq.passes.batching import BatchSignature
from relayq.passes.quantization.annotation.annotate import Plan
from relayq.passes.quantization.annotation.candidates import Candidates
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_axis, count, is_layer
from relayq.passes.quantization.profiling.dataset import Census, batches
from relayq.passes.quantization.profiling.profile import (
    Profile,
    Sample,
    choose_samples,
    fingerprint,
    largest_sizes,
    tensor_keys,
)
from relayq.passes.quantization.profiling.statistics import HUGE, Statistics
from relayq.passes.quantization.traits import is_float32
from relayq.runtime.shapes import bind_sizes
from relayq.tuning.compared import compared_tensors
from relayq.tuning.running import (
    Runner,
    compiled,
    image_tensors,
    input_sizes,
    showing,
)

# Small tensors wait and are counted together, which saves most of NumPy's cost for each call.
_WAITING_BYTES = 32 << 20
_WAITING_CALLS = 256
_LARGE_TENSOR = 1 << 15
# Float results that differ by this share or less are those of one model.
_ROUNDING = 1e-4


def tensors_to_profile(function: Function, config: QConfig | None = None) -> list[Node]:
    """The tensors that some choice of options rounds or, if no search follows, that these do."""
    configs = [QConfig(), QConfig(calibrate_mode="max"), QConfig(weight_scale="power2")]
    if config is None:
        configs.append(QConfig(target="onnx"))
    else:
        configs = [config, *configs * (config.calibrate_mode == "auto" or config.has_budget)]
    rounded = set().union(
        *(Plan(function, Candidates(function, each).first_recipe()).rounded for each in configs)
    )
    return [node for node in function.nodes if node in rounded]


def observe(
    function: Function,
    tensors: Iterable[Node],
    dataset: Any,
    *,
    ranges_only: bool = False,
) -> Profile:
    """The profile of `tensors`, of the layers' inputs and of the function's own.

    Histograms take most of the time, and `ranges_only` leaves them empty.
    """
    census = Census(function)
    profile = Observer(function, tensors, ranges_only).gather(batches(dataset, function, census))
    return completed(profile, function, census)


class Observer:
    """A function compiled to show its inner tensors."""

    def __init__(
        self,
        function: Function,
        tensors: Iterable[Node],
        ranges_only: bool = False,
        threads: int | None = None,
    ) -> None:
        self._ranges_only = ranges_only
        self._params, self._fingerprint = function.params, fingerprint(function)
        self._keys, self._compared = tensor_keys(function), compared_tensors(function)
        axes: dict[Node, set[int]] = {node: set() for node in (*function.params, *tensors)}
        for layer in filter(is_layer, function.nodes):
            data, others = layer.inputs[0], layer.inputs[1:]
            if others and others[0].is_const and isinstance(layer.type, TensorType):
                axis = channel_axis(layer)
                fixed = axis < data.rank and isinstance(data.shape[axis], int)
                axes.setdefault(data, set()).update([axis] * fixed)
        self._axes = {x: found for x, found in axes.items() if is_float32(x) and x in self._keys}
        wanted = dict.fromkeys([*self._compared, *self._axes])
        self._computed = [node for node in wanted if node not in function.params]
        summarised = self._axes.keys() - set(self._compared) if ranges_only else ()
        self._run = _summarising(function, self._computed, summarised, threads)
        # What comes after these, such as a detector's choice of boxes, may mix the samples.
        shown = Function(function.params, self._computed, conditions=function.conditions)
        self._signature = BatchSignature(shown)

    def gather(self, checked_batches: Iterable[list[Array]]) -> Profile:
        axes = {self._keys[node]: found for node, found in self._axes.items()}
        tally = _Tally(axes, self._ranges_only)
        nodes = (*self._params, *self._computed)
        sizes: dict[str, int] = {}
        samples: dict[bytes, Sample] = {}
        for batch in checked_batches:
            sizes = largest_sizes(sizes, input_sizes(self._params, batch))
            for arrays in self._signature.samples(batch):
                inputs = tuple(array.copy() for array in arrays)  # a loader may reuse its buffer
                values = dict(zip(nodes, (*inputs, *self._run(inputs)), strict=True))
                tally.add([values[node] for node in self._axes])
                sample = Sample(inputs, tuple(values[node] for node in self._compared))
                samples = choose_samples({**samples, sample.key: sample})
        return Profile(self._fingerprint, tally.total(), sizes, samples)


def _summarising(
    function: Function, tensors: Sequence[Node], summarised: Container[Node], threads: int | None
) -> Runner:
    """Gives the tensors, but of large `summarised` ones only the extremes of each row.

    Kernels find those while the tensor is in cache. A mask or a NaN would hide a row's ordinary
    extremes, so from the first of them on, the tensors come whole.
    """
    whole = functools.cache(lambda: showing(function, tensors, threads))
    images = image_tensors(function)
    large = {x for x in tensors if x in summarised and count(x.tensor.size, {}) >= _LARGE_TENSOR}
    if not large:
        return whole()

    def extremes(x: Node) -> Node:
        axes = (1, x.rank - 1) if x in images else (x.rank - 1,)
        return ops.concatenate(
            ops.reduce_min(x, axes=axes), ops.reduce_max(x, axes=axes), axis=axes[0]
        )

    outputs = [extremes(x) if x in large else x for x in tensors]
    brief: Runner | None = compiled(Function(function.params, outputs), threads)

    def run(arrays: Sequence[Array]) -> list[Array]:
        nonlocal brief
        if brief is not None:
            results = brief(arrays)
            ends = [value.ravel() for x, value in zip(tensors, results, strict=True) if x in large]
            if (np.abs(np.concatenate(ends)) < HUGE).all():
                return results
            brief = None
        return whole()(arrays)

    return run


def completed(profile: Profile, function: Function, census: Census) -> Profile:
    """With what the reader of the data noted, if there were any numbers in it."""
    keys = tensor_keys(function)
    for index, param in enumerate(function.params):
        statistics = profile.tensors.get(keys[param])
        inputs = (sample.inputs[index] for sample in profile.samples.values())
        is_blank = statistics is not None and statistics.size and statistics.low > statistics.high
        if is_blank and not any(np.isfinite(x).any() for x in inputs):
            raise Error(
                f"the calibration data of input {param.label!r} is all NaN or infinite: "
                "check its loading"
            )
    return dataclasses.replace(profile, count=census.count, peaks=census.peaks)


def adopted(profile: Profile, function: Function) -> Profile:
    """The profile for this function, if it is of the same model.

    A later release may simplify a model to another graph. The samples then show it to be the same,
    tensors of the source model keep their statistics, and the samples give those of the others.
    """
    if profile.fingerprint == fingerprint(function):
        return rebatched(profile, function)
    samples = [s for s in profile.samples.values() if len(s.inputs) == len(function.params)]
    if not samples or not all(_takes(function.params, sample.inputs) for sample in samples):
        raise profile.mismatch(function)
    observer = Observer(function, tensors_to_profile(function))
    try:
        again = observer.gather(list(sample.inputs) for sample in samples)
    except Error:
        raise profile.mismatch(function) from None
    if not all(_is_reproduced(sample, again.samples.get(sample.key)) for sample in samples):
        raise profile.mismatch(function)
    named = {key: seen for key, seen in profile.tensors.items() if "~" not in key}
    tensors = {key: named.get(key, seen) for key, seen in again.tensors.items()}
    return dataclasses.replace(profile, fingerprint=again.fingerprint, tensors=tensors)


def _is_reproduced(saved: Sample, now: Sample | None) -> bool:
    if now is None or [x.shape for x in saved.results] != [x.shape for x in now.results]:
        return False
    for expected, actual in zip(saved.results, now.results, strict=True):
        ordinary = np.abs(expected) < HUGE
        error, signal = (x[ordinary].astype(np.float64) for x in (actual - expected, expected))
        if not error @ error <= _ROUNDING**2 * (signal @ signal):
            return False
    return bool(saved.results)


def rebatched(profile: Profile, function: Function) -> Profile:
    """The profile with samples that the function takes, if it is fixed at another batch size."""
    samples, signature = list(profile.samples.values()), BatchSignature(function)
    wanted = [param.shape[0] if param.rank else None for param in function.params]
    batch = next((size for size in wanted if isinstance(size, int)), None)
    if all(_takes(function.params, sample.inputs) for sample in samples):
        return profile
    if signature.batch.size is None:
        raise Error(
            "the profile's samples do not fit this model, and its first axis is not proved to be "
            f"a batch: {signature.batch.doubt}"
        )
    run, regrouped = compiled(Function(function.params, compared_tensors(function))), {}
    try:
        rows = [np.concatenate(arrays) for arrays in zip(*(s.inputs for s in samples), strict=True)]
        for start in range(0, len(rows[0]), batch or 1):
            picks = np.arange(start, start + (batch or 1))
            inputs = tuple(signature.ordered([x.take(picks, 0, mode="wrap") for x in rows]))
            sample = Sample(inputs, tuple(run(inputs)))
            regrouped[sample.key] = sample
    except (Error, ValueError) as problem:
        raise Error(f"the profile's samples do not fit this model: {problem}") from None
    return dataclasses.replace(profile, samples=choose_samples(regrouped))


def _takes(params: Sequence[Node], arrays: Sequence[Array]) -> bool:
    try:
        bind_sizes([param.tensor for param in params], arrays, {})
    except (Error, ValueError):
        return False
    return True


class _Tally:
    """Running statistics of several tensors."""

    def __init__(self, channel_axes: dict[str, set[int]], ranges_only: bool) -> None:
        self._axes, self._ranges_only = channel_axes, ranges_only
        self._totals: dict[str, Statistics] = {}
        self._waiting: list[Sequence[Array]] = []
        self._bytes = 0

    def add(self, values: Sequence[Array]) -> None:
        if self._waiting and [x.shape for x in values] != [x.shape for x in self._waiting[0]]:
            self._flush()
        self._waiting.append(values)
        size = sum(value.nbytes for value in values)
        self._bytes += size
        if self._bytes + 4 * size > _WAITING_BYTES or len(self._waiting) == _WAITING_CALLS:
            self._flush()

    def total(self) -> dict[str, Statistics]:
        self._flush()
        return self._totals

    def _flush(self) -> None:
        for key, arrays in zip(self._axes, zip(*self._waiting, strict=True), strict=False):
            stacked = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
            new = Statistics.of(stacked, self._axes[key], self._ranges_only)
            self._totals[key] = self._totals[key].merge(new) if key in self._totals else new
        self._waiting, self._bytes = [], 0
