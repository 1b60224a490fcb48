"""One pass over a dataset with a float graph and its quantized form, keeping only running sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from relayq.ir import Array, Function, IRModule, Node
from relayq.passes.batching import BatchSignature
from relayq.passes.quantization.bounds import bounds_of, with_range_check
from relayq.passes.quantization.layers import find_layers
from relayq.passes.quantization.profiling.dataset import batches
from relayq.passes.quantization.profiling.statistics import HUGE, Statistics
from relayq.passes.quantization.traits import is_float32
from relayq.report.comparison import Comparison
from relayq.report.errors import Histogram, LayerError, OutputError
from relayq.report.layers import LayerRow, layers
from relayq.report.probes import Encodings, Pairing, Probe
from relayq.report.verdict import Verdict
from relayq.tuning.recordings import Recordings
from relayq.tuning.running import compiled

_BINS = 64


def measure(reference: Function, qmod: IRModule, encodings: Encodings, dataset: Any) -> Comparison:
    """`reference` is the simplified float graph, with the inputs and outputs of `qmod`."""
    quantized, rows = qmod.main, layers(qmod)
    pairing = Pairing(reference, quantized, encodings)
    watches = _watches(rows, quantized, pairing)
    distinct = list(dict.fromkeys(watches))
    ends = [(x, pairing.real(y)) for x, y in zip(reference.outputs, quantized.outputs, strict=True)]
    noises = [_Noise(_holds_scores(x)) for x, _ in ends]

    exact_side = [*reference.outputs, *(x for watch in distinct for x in watch.exact_side)]
    quantized_side = [y for _, y in ends] + [w.probe.accumulated for w in distinct if w.probe]
    bounds = bounds_of(qmod)
    checks = with_range_check(quantized, bounds).outputs[:1] if bounds else ()
    run_exact = _Taps(reference.params, exact_side)
    pairs = dataset.state.pairs if isinstance(dataset, Recordings) else ()
    carried = {pair.input_index: quantized.outputs[pair.output_index] for pair in pairs}
    run_quantized = _Taps(quantized.params, [*quantized_side, *checks, *carried.values()])
    own: dict[int, Array] = {}  # the quantized model's state, by the index of its input
    signature = BatchSignature(reference)
    calls = beyond_range = 0
    for batch in batches(dataset, reference):
        for arrays in [batch] if carried and dataset.is_carried else signature.samples(batch):
            own = own if carried and dataset.continues else {}
            exact = run_exact(arrays)
            actual = run_quantized([own.get(n, array) for n, array in enumerate(arrays)])
            own = {n: actual[y].copy() for n, y in carried.items()}  # a loader may reuse its buffer
            for noise, (x, y) in zip(noises, ends, strict=True):
                noise.add(exact[x], actual[y])
            for watch in distinct:
                watch.add(exact, actual)
            calls += 1
            beyond_range += any(actual[check].any() for check in checks)

    outputs = zip(quantized.output_names, quantized.outputs, reference.outputs, noises, strict=True)
    return Comparison(
        tuple(watch.result(row) for row, watch in zip(rows, watches, strict=True)),
        tuple(noise.result(name, y.dtype, x.dtype) for name, y, x, noise in outputs),
        calls,
        beyond_range,
        Verdict.of(qmod, rows),
    )


def _holds_scores(output: Node) -> bool:
    """Whether each sample has one vector of a fixed length, as a classifier gives."""
    sizes = [size for size in output.shape[1:] if size != 1]
    return is_float32(output) and len(sizes) == 1 and isinstance(sizes[0], int) and sizes[0] > 1


def _watches(rows: Sequence[LayerRow], quantized: Function, pairing: Pairing) -> list[_Watch]:
    """One for each row. The second row of an attention shares the first one's."""
    names = {layer.name for layer in find_layers(quantized)}
    watches: list[_Watch] = []
    for row in rows:
        watches.append(_Watch(row.name, pairing) if row.name in names else watches[-1])
    return watches


class _Taps:
    """A compiled graph that gives some of its tensors, by node."""

    def __init__(self, params: Sequence[Node], wanted: Iterable[Node]) -> None:
        self._params = params
        self._computed = [node for node in dict.fromkeys(wanted) if node not in params]
        self._run = compiled(Function(params, self._computed or params))

    def __call__(self, arrays: Sequence[Array]) -> dict[Node, Array]:
        values = dict(zip(self._computed, self._run(arrays), strict=False))
        return values | dict(zip(self._params, arrays, strict=True))


class _Noise:
    """The difference between two versions of a tensor. NaN and masks in the first do not count."""

    def __init__(self, holds_scores: bool = False) -> None:
        self._holds_scores = holds_scores
        self._choices = self._same_choices = 0
        self._signal = self._noise = self._largest = 0.0
        self._size = self._equal = self._resized = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self._resized += 1
            return
        self._size += expected.size
        self._equal += int(np.count_nonzero(expected == actual))
        if self._holds_scores and expected.size:
            ours, theirs = (x.reshape(len(x), -1).argmax(1) for x in (actual, expected))
            self._choices += len(ours)
            self._same_choices += int(np.count_nonzero(ours == theirs))
        signal = expected.astype(np.float64).ravel()
        with np.errstate(invalid="ignore"):
            error = actual.ravel() - signal
            noise, energy = float(error @ error), float(signal @ signal)
        if not (energy < HUGE and noise < HUGE):
            ordinary = np.abs(signal) < HUGE
            signal, error = signal[ordinary], error[ordinary]
            error[np.isnan(error)] = np.inf
            noise, energy = float(np.square(error).sum()), float(signal @ signal)
        self._signal += energy
        self._noise += noise
        self._largest = max(self._largest, error.max(initial=0), -error.min(initial=0))

    @property
    def sqnr_db(self) -> float | None:
        if not self._size:
            return None
        if not self._noise:
            return math.inf
        ratio = self._signal / self._noise
        return 10 * math.log10(ratio) if ratio else -math.inf

    def result(self, name: str, dtype: str, float_model_dtype: str) -> OutputError:
        if not self._size:
            return OutputError(name, dtype, None, None, None, self._resized)
        if "float" in float_model_dtype:
            top1 = self._same_choices / self._choices if self._choices else None
            figures = (self.sqnr_db, float(self._largest), None, self._resized, top1)
            return OutputError(name, dtype, *figures)
        return OutputError(name, dtype, None, None, self._equal / self._size, self._resized)


class _Watch:
    """The running figures of one layer."""

    def __init__(self, layer: str, pairing: Pairing) -> None:
        self._layer = layer
        self.probe: Probe | None = pairing.probe(layer)
        data = pairing.float_input(layer)
        self._input = data if data is not None and is_float32(data) else None
        self._rounding = pairing.rounding(layer)
        self._own, self._accumulated = _Noise(), _Noise()
        self._statistics: Statistics | None = None
        self._clipped = 0

    @property
    def exact_side(self) -> list[Node]:
        nodes = [self.probe.expected, self.probe.own] if self.probe else []
        nodes += [self._rounding.values] if self._rounding else []
        return nodes if self._input is None else [*nodes, self._input]

    def add(self, exact: dict[Node, Array], actual: dict[Node, Array]) -> None:
        if probe := self.probe:
            self._own.add(exact[probe.expected], exact[probe.own])
            self._accumulated.add(exact[probe.expected], actual[probe.accumulated])
        if self._input is not None:
            new = Statistics.of(exact[self._input][None])
            self._statistics = self._statistics.merge(new) if self._statistics else new
        if self._rounding:
            values, qparams = exact[self._rounding.values], self._rounding.qparams
            # Within half a step of the ends a value is only rounded.
            (low, high), slack = qparams.range, qparams.scale / 2
            self._clipped += int(np.count_nonzero((values < low - slack) | (values > high + slack)))

    def result(self, row: LayerRow) -> LayerError:
        probe, rounding, seen = self.probe, self._rounding, self._statistics
        return LayerError(
            **vars(row),
            input_tensor=None if self._input is None else self._input.name,
            input_range=rounding.qparams.range
            if rounding and rounding.values is self._input
            else None,
            clipped=self._clipped / seen.size if rounding and seen and seen.size else None,
            own_sqnr_db=self._own.sqnr_db,
            accumulated_sqnr_db=self._accumulated.sqnr_db,
            tensor=probe.expected.label if probe else None,
            measured_with=tuple(x for x in probe.layers if x != self._layer) if probe else (),
            histogram=_histogram(seen) if seen else None,
        )


def _histogram(statistics: Statistics) -> Histogram | None:
    low, high = statistics.range
    inner, outer, counts = statistics.histogram()
    if not counts.size or low == high:
        return None
    # Each narrow bin is spread evenly over its width, or the wide ones would show a comb.
    starts, stops = np.minimum(inner, outer), np.maximum(inner, outer)
    order = np.argsort(starts)
    totals = np.cumsum(counts[order])
    corners = np.stack([starts[order], stops[order]], 1).ravel()
    below = np.stack([totals - counts[order], totals], 1).ravel()
    inside = np.interp(np.linspace(low, high, _BINS + 1)[1:-1], corners, below)
    return Histogram(low, high, np.diff(np.rint([0, *inside, totals[-1]])).astype(np.int64))
