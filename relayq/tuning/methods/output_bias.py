"""Taking the mean error of a whole model off the biases of its last layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Function, Node, const, transform
from relayq.ops.simulation import bias_correction
from relayq.passes.quantization.layers import channel_axis
from relayq.passes.quantization.profiling.profile import Sample
from relayq.tuning.compared import compared_in_annotated

# The mean of n errors holds 1/n of their noise by chance, so fewer samples would add too much.
_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 32
# The share of the squared error that a mean must explain, beyond what chance does.
_WORTHWHILE = 0.1


def recentred(
    calibrated: Function,
    samples: Sequence[Sample],
    runner: Callable[[], Callable[[Sequence[Array]], Sequence[Array]]],
) -> Function:
    """A channel that hardly varies rounds the same way each time, which no layer alone shows."""
    compared, samples = compared_in_annotated(calibrated), samples[:_MOST_SAMPLES]
    last = {n: found for n, x in enumerate(compared) if (found := _correction_of(x, calibrated))}
    if not last or len(samples) < _FEWEST_SAMPLES:
        return calibrated
    run = runner()
    results = [run(sample.inputs) for sample in samples]
    shifts = {}
    for index, node in last.items():
        pairs = [(s.results[index], r[index]) for s, r in zip(samples, results, strict=True)]
        if (mean := _mean_error(pairs, channel_axis(node.inputs[0]))) is not None:
            old = node.inputs[1].value
            shifts[node] = const((old + mean.reshape(old.shape)).astype(np.float32))

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        return old.with_inputs([inputs[0], shifts[old]] if old in shifts else inputs)

    return transform(calibrated, visit) if shifts else calibrated


def _correction_of(tensor: Node, function: Function) -> Node | None:
    """Of the layer whose result the tensor is, but for a bias, if nothing else reads that."""
    if tensor.op is ops.add and tensor.inputs[1].is_const:
        tensor, whole = tensor.inputs[0], tensor
        if tensor.shape != whole.shape or len(function.readers[tensor]) > 1:
            return None
    return tensor if tensor.op is bias_correction else None


def _mean_error(pairs: Sequence[tuple[Array, Array]], axis: int) -> Array | None:
    if any(a.shape != b.shape or not a.size for a, b in pairs):
        return None
    with np.errstate(all="ignore"):
        errors = [
            np.moveaxis(a - b.astype(float), axis, 0).reshape(a.shape[axis], -1) for a, b in pairs
        ]
        mean, energy = (np.mean([(e**power).mean(1) for e in errors], 0) for power in (1, 2))
        is_telling = np.square(mean).sum() > (_WORTHWHILE + 2 / len(pairs)) * energy.sum()
    return np.asarray(mean) if is_telling else None
