"""What a profile gives the search: samples to fit on, others to check on, and sound ranges."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from relayq.ir import Array, Function, Node, walk
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import channel_axis
from relayq.passes.quantization.profiling.dataset import peak_of
from relayq.passes.quantization.profiling.profile import Profile, Sample, tensor_keys
from relayq.passes.quantization.traits import has_rows
from relayq.tuning.compared import compared_tensors
from relayq.tuning.constants import CORRUPT_RATIO, SCANT_SAMPLES, SCANT_VALUES, TELLING_SHARE
from relayq.tuning.diagnosis import report_corrupt
from relayq.tuning.observe import Observer
from relayq.tuning.running import compiled


@dataclasses.dataclass(frozen=True)
class DataSplit:
    profile: Profile
    fitting: list[Sample]
    held_out: list[Sample]  # which no method is fitted on
    # Where scant held-out samples have set the ranges too, what those would be without them.
    narrower: Profile | None = None

    @property
    def samples(self) -> list[Sample]:
        return self.held_out + self.fitting


def split_data(profile: Profile, function: Function, config: QConfig) -> DataSplit:
    """A named mode means all of the data, so only "auto" takes its ranges from a part."""
    samples = _with_results(list(profile.samples.values()), function)
    is_auto = config.calibrate_mode == "auto"
    corrupt = _corrupt(profile, function) if is_auto else {}
    sound = [
        sample
        for sample in samples
        if all(peak_of(sample.inputs[index]) < least for index, least in corrupt.items())
    ]
    samples = sound or samples
    if corrupt:  # such a chunk would spoil the state of those after it too
        limit = min(corrupt.values())
        steps = itertools.takewhile(
            lambda step: all(peak_of(x) < limit for x in step if x.dtype.kind == "f"),
            profile.excerpt,
        )
        profile = dataclasses.replace(profile, excerpt=list(steps))
    # They are in the order of their hashes, so the split does not depend on the data's order.
    count = len(samples)
    held = max(count // 4, min(count // 3, 8), count > 1)
    fitting, held_out = samples[held:], samples[:held]
    if held and (corrupt or held >= TELLING_SHARE * profile.count > 0):
        if is_auto:
            return DataSplit(_observed_again(profile, function, fitting), fitting, held_out)
        if _is_scant(profile) and config.calibrate_mode != "global_scale":
            narrower = _observed_again(profile, function, fitting)
            return DataSplit(profile, fitting, held_out, narrower)
    return DataSplit(profile, fitting, held_out)


def _is_scant(profile: Profile) -> bool:
    sizes = (seen.size for seen in profile.tensors.values())
    return profile.count < SCANT_SAMPLES or min(sizes, default=0) < SCANT_VALUES


def unseen_tensors(split: DataSplit, function: Function) -> set[Node]:
    """Those whose range the data did not show: never reached, or from an input that stood still."""
    seen = split.profile.by_node(function)
    still = {
        param
        for index, param in enumerate(function.params)
        if param in seen and never_varied([sample.inputs[index] for sample in split.samples])
    }
    for node in function.nodes:
        if not still.isdisjoint(node.inputs):
            still.add(node)
    blank = {node for node, values in seen.items() if values.low >= values.high}
    return {node for node in still | blank if node not in seen or not seen[node].pinned}


def gating_layers(function: Function) -> list[Node]:
    """Layers with one row to a sample that steer layers with many, as in squeeze-and-excite.

    A few dozen rows do not show a channel that fires rarely, and to clip it ruins a whole map.
    """

    def is_one_row(layer: Node) -> bool:
        sizes = list(layer.inputs[0].shape)
        del sizes[channel_axis(layer)]
        return all(size == 1 for size in sizes[1:])

    layers = list(filter(has_rows, function.nodes))
    steering = set(walk([layer for layer in layers if not is_one_row(layer)]))
    return [layer for layer in layers if layer in steering and is_one_row(layer)]


def last_layers(tensors: Sequence[Node]) -> list[Node]:
    """Those with weights that the tensors come from, with no other in between."""
    layers = list(filter(has_rows, walk(tensors)))
    earlier = set(walk(layer.inputs[0] for layer in layers))
    return [layer for layer in layers if layer not in earlier]


def never_varied(arrays: Sequence[Array]) -> bool:
    return len(arrays) > 1 and all(np.array_equal(array, arrays[0]) for array in arrays)


def _corrupt(profile: Profile, function: Function) -> dict[int, float]:
    """By the index of an input, the least peak of the few samples that are far from all others."""
    found = {}
    for index, param in enumerate(function.params):
        peaks = profile.peaks.get(param.label, ())
        for count in range(min(len(peaks) - 1, (profile.count + 8) // 16), 0, -1):
            if peaks[count - 1].value > CORRUPT_RATIO * peaks[count].value > 0:
                found[index] = peaks[count - 1].value
                report_corrupt(param.label, peaks[:count], peaks[count])
                break
    return found


def _observed_again(profile: Profile, function: Function, samples: Iterable[Sample]) -> Profile:
    tensors = [node for node, key in tensor_keys(function).items() if key in profile.tensors]
    again = Observer(function, tensors).gather(list(sample.inputs) for sample in samples)
    pinned = {key: seen for key, seen in profile.tensors.items() if seen.pinned}
    return dataclasses.replace(profile, tensors={**again.tensors, **pinned})


def _with_results(samples: list[Sample], function: Function) -> list[Sample]:
    """A saved profile is sure to hold the results only where those are the model's own outputs."""
    compared = compared_tensors(function)
    if set(compared) <= set(function.outputs) and all(
        len(s.results) == len(compared) for s in samples
    ):
        return samples
    run = compiled(Function(function.params, compared)) if compared else lambda inputs: []
    return [Sample(sample.inputs, tuple(run(sample.inputs))) for sample in samples]
