"""Warnings about data that cannot be trusted, and about results far from the float model."""

from __future__ import annotations

from collections.abc import Sequence

from relayq.errors import listed, warn
from relayq.ir import Array
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.profiling.dataset import Peak
from relayq.passes.quantization.profiling.profile import SAMPLE_BYTES, Sample

_NAMES_SHOWN = 6
_ENOUGH = "calibrate on a few dozen varied inputs like those that the model will see"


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


def report_unmeasured(outputs: Sequence[str]) -> None:
    warn(
        f"the accuracy of {listed(outputs)} could not be checked, because "
        "the data decides its size, which was never the float model's: judge it yourself, give "
        "quantize a metric, or keep the layers that decide the size in float with skip=..."
    )


def report_corrupt(name: str, corrupt: Sequence[Peak], next_highest: Peak) -> None:
    which = listed([peak.where for peak in corrupt if peak.where], show=str)
    warn(
        f"{which if corrupt[0].where else f'{len(corrupt)} sample(s)'} of the calibration data "
        f"reach {corrupt[0].value:.4g} in {name!r}, where the others stay within "
        f"{next_highest.value:.4g}, so they set no ranges: check how they were prepared"
    )


def report_ruin(output: str, sqnr_db: float, guilty: Sequence[str], config: QConfig) -> None:
    """`guilty` are the layers that make most of the noise, worst first."""
    shown = list(guilty[:_NAMES_SHOWN])
    cause = f"most of the error comes from the layers {', '.join(map(repr, shown))}"
    remedies = [f"keep those layers in float with skip={shown}"] if shown else []
    if config.calibrate_mode != "auto":
        remedies.insert(0, "use calibrate_mode='auto', which gives them wider formats")
    remedies.append("ask for the accuracy that you need with min_sqnr_db=...")
    warn(
        f"quantization leaves {output!r} at {sqnr_db:.0f} dB SQNR on the calibration data, "
        f"far from the float model, and {cause if shown else 'no one layer is to blame'}: "
        f"{', or '.join(remedies)}"
    )
