"""Weight scales at which four neighbouring products, or else two, add up within 16 bits.

A processor without a dot product of bytes, such as one with AVX2 alone, then widens half as many
sums and has none to mend. It costs the weights under a bit, which error feedback mostly repays.
"""

from __future__ import annotations

import numpy as np

from relayq.ir import Array, Node, Sizes
from relayq.ops.bounds import SHORT_SUM_WEIGHT
from relayq.passes.quantization.layers import node_macs
from relayq.passes.quantization.recipe import HEADROOM, PAIR_HEADROOM
from relayq.passes.quantization.scales import scale_for
from relayq.passes.quantization.traits import has_rows

# By the name of the method, the words whose first halves make one sum, as their second halves do.
WORDS = {HEADROOM: 2, PAIR_HEADROOM: 1}
_CHAIN = 8  # the inputs of two words
# Less work than this takes no time, and with fewer rows the time goes to fetching the weights.
_FEWEST_MACS, _FEWEST_ROWS = 1 << 20, 4


def gains_by_headroom(layer: Node, sizes: Sizes) -> bool:
    if not (has_rows(layer) and layer.inputs[1].is_const) or layer.attrs.get("groups", 1) > 1:
        return False
    weight = layer.inputs[1].value
    is_busy = node_macs(layer, sizes) >= max(_FEWEST_MACS, _FEWEST_ROWS * weight.size)
    return is_busy and weight.shape[1] % _CHAIN == 0


def with_headroom(scale: Array, weight: Array, words: int) -> Array:
    """Each output channel's scale, widened as far as its largest sum needs."""
    chains = np.moveaxis(weight, 1, -1).reshape(len(weight), -1, words, 2, 2)
    largest = np.zeros(len(weight), np.float32)
    for part in (np.maximum(chains, 0), np.maximum(-chains, 0)):
        pairs = part[..., 0] + part[..., 1]
        largest = np.maximum(largest, np.einsum("cnwh->cnh", pairs).max((1, 2)))
    # Rounding adds half a step to each weight, at most.
    needed = scale_for(largest, SHORT_SUM_WEIGHT - words, power2=False)
    return np.asarray(np.maximum(scale, needed.reshape(scale.shape)))
