"""The values at which int16 arithmetic is most likely to go wrong."""

import numpy as np

from relayq.ir import const
from relayq.ops import qnn
from support.kernels import var

BOUNDS = [((-32767, 32767), 0), ((-32768, 32767), -7), ((-2047, 2047), 0), ((3, 900), 0)]
# The operator, the shapes of a sample and of the weights, and the attributes.
LAYERS = {
    "dense": (qnn.dense, (511,), (18, 511), {}),
    "dense on rows": (qnn.dense, (3, 511), (18, 511), {}),
    "convolution": (qnn.conv, (56, 3, 4), (18, 56, 3, 3), {}),
    "depthwise": (qnn.conv, (12, 5, 6), (12, 1, 5, 5), {"groups": 12}),
    "transposed": (qnn.conv_transpose, (127, 2, 2), (3, 127, 2, 2), {}),
}


def hard_floats(rng):
    """For a scale of 0.5: ties and their neighbours at every bound, and every kind of float."""
    codes = np.add.outer([0, 3, 900, 2047, 32767, 65536, 2**22, 2**31], np.arange(-9, 10) / 2)
    ties = np.float32([codes, -codes]) / 2
    near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    any_bits = rng.integers(0, 2**32, 500, np.uint32).view(np.float32)
    odd = np.float32([np.nan, -np.nan, np.inf, -np.inf, -0.0, 3.4e38, -3.4e38])
    return np.concatenate([x.ravel() for x in (odd, ties, *near, any_bits, odd)])


def worst_case(layer):
    """A layer and its input. Channels and samples take turns at the two ends of their types."""
    op, sample, weight_shape, attrs = LAYERS[layer]
    weights, x = np.full(weight_shape, 127, np.int8), np.full((2, *sample), 32767, np.int16)
    weights[::2], x[0] = -128, -32768
    return op(var("x", x.shape, "int16"), const(weights), zero_point=0, **attrs), x
