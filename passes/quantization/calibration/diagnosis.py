"""Warnings about data that cannot be trusted, and about results far from the float model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence

from relayq.errors import AccuracyWarning, listed
from relayq.ir import Array, Node
from relayq.passes.quantization.calibration.damage import Damage
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import is_layer
from relayq.passes.quantization.profiling.profile import SAMPLE_BYTES, Sample

# A result below this gets a warning.
DAMAGED_DB = 15.0
_NAMES_SHOWN = 6
_ENOUGH = "calibrate on a few dozen varied inputs like those that the model will see"


def warn(message: str, category: type[Warning] = AccuracyWarning) -> None:
    """Point at the first caller outside relayq, however deep the passes are nested."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("relayq."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def check_data(samples: Sequence[Sample]) -> None:
    """A profile keeps each distinct input once, so copies of one image count as that image."""
    arrays = [array for sample in samples for array in sample.inputs if array.size > 1]
    if arrays and all(map(_is_constant, arrays)):
        warn(f"the calibration inputs are constant, so they show no real ranges: {_ENOUGH}")
    elif len(samples) == 1 and _is_whole_dataset(samples[0]):
        warn(f"the calibration data is one sample, too little to set ranges from: {_ENOUGH}")


def _is_constant(array: Array) -> bool:
    return bool(array.min() == array.max())


def _is_whole_dataset(sample: Sample) -> bool:
    """Whether it is a batch of one, and is alone for want of others, not for want of room."""
    batches = {len(array) for array in sample.inputs if array.ndim > 1}
    return batches == {1} and 2 * sum(x.nbytes for part in sample for x in part) <= SAMPLE_BYTES


def report_unmeasured(outputs: Sequence[Node]) -> None:
    warn(
        f"the accuracy of {listed(node.label for node in outputs)} could not be checked, because "
        "the data decides its size, which was never the float model's: judge it yourself, give "
        "quantize a metric, or keep the layers that decide the size in float with skip=..."
    )


def report_damage(output: Node, damage: Damage, guilty: Sequence[Node], config: QConfig) -> None:
    """`guilty` are layers and rounded tensors of the float graph, worst first."""
    layers = [node.origin.layer for node in guilty if is_layer(node) and node.origin]
    tensors = [node.label for node in guilty if not is_layer(node)]
    causes = [
        f"{kind} {', '.join(map(repr, names[:_NAMES_SHOWN]))}"
        for kind, names in (("the layers", layers), ("the rounding of", tensors))
        if names
    ]
    cause = f"most of the error comes from {' and '.join(causes)}"
    remedies = [f"keep those layers in float with skip={layers[:_NAMES_SHOWN]}"] if layers else []
    if config.calibrate_mode != "auto":
        remedies.insert(0, "use calibrate_mode='auto', which mends them or moves them to float")
    remedies.append("ask for the accuracy that you need with min_sqnr_db=...")
    warn(
        f"quantization leaves {output.label!r} at {damage.sqnr_db:.0f} dB SQNR on the calibration "
        f"data, far from the float model, and {cause if causes else 'no one layer is to blame'}: "
        f"{', or '.join(remedies)}"
    )
