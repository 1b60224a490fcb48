"""The worst case of an integer layer's sums, proved from its weights."""

import numpy as np

from relayq.ir import Array

INT32_MAX = 2**31 - 1


def accumulator_bounds(
    weight: Array, zero_point: int, codes: tuple[int, int] = (0, 255)
) -> tuple[Array, Array]:
    """The least and greatest sum of `(code - zero_point) * weight` over a range of codes.

    `weight` has signed integers, with output channels on axis 0. The results are int64, by channel.
    """
    taps = tuple(range(1, weight.ndim))
    # Every build runs this over all the weights, and NumPy sums twice as fast in 32 bits.
    is_small = weight.itemsize == 1 and 128 * weight[:1].size <= INT32_MAX
    magnitudes = np.abs(weight).view(f"u{weight.itemsize}")  # which is right for -128 too
    total, reach = (x.sum(taps, "i4" if is_small else "i8") for x in (weight, magnitudes))
    positive = (total.astype(np.int64) + reach) // 2
    negative = total - positive
    below, above = (end - zero_point for end in codes)
    return positive * below + negative * above, positive * above + negative * below
