"""Which microkernel multiplies a layer's bytes on AVX2, whose own product of them saturates."""

from __future__ import annotations

from dataclasses import dataclass

from relayq.kernels.cpu.avx2_chains import CHAIN, HEIGHT, Chains
from relayq.kernels.cpu.avx2_residuals import SmallWeights, best_chain, window_bytes
from relayq.kernels.cpu.builder import DOT_BYTES
from relayq.kernels.cpu.microkernel import LayerWeights, Microkernel

_PACKED_COLUMNS = 64  # fewer do not repay packing the inputs
# The codes of shallower layers fill their range, and would spill too often: those that a ReLU cuts
# short, and still more those whose own row sets the range.
_ONE_SIDED_DEPTH, _DYNAMIC_DEPTH = 128, 384


@dataclass(frozen=True)
class Avx2Bytes(Microkernel):
    """Widens the bytes first, as the portable one does, unless sums in 16 bits are quicker."""

    def fitted(self, layer: LayerWeights) -> Microkernel:
        panels, tap_bytes = layer.panels, layer.tap_bytes
        if _suits_chains(layer):
            is_signed = layer.is_dynamic or layer.zero_point != 0
            return Chains(self.dtype, (HEIGHT, HEIGHT), self.cost, is_signed, layer.is_dynamic)
        has_windows = tap_bytes == DOT_BYTES or tap_bytes >= 2 * DOT_BYTES
        if not (has_windows and panels.shape[1] > 1 and (chain := best_chain(panels, tap_bytes))):
            return self
        return SmallWeights(self.dtype, self.tile_rows, self.cost, chain, window_bytes(tap_bytes))


def _suits_chains(layer: LayerWeights) -> bool:
    depth, repeated = (layer.panels.shape[1] - 1) * DOT_BYTES, -layer.tap_bytes % CHAIN
    if layer.groups > 1 or layer.tap_bytes < CHAIN or 3 * repeated > depth:
        return False
    if layer.is_windowed and (repeated or layer.is_dynamic):
        return False
    if layer.is_dynamic:
        return min(depth, layer.columns) >= _DYNAMIC_DEPTH
    is_two_sided = 64 <= layer.zero_point < 192
    return layer.columns >= _PACKED_COLUMNS and (is_two_sided or depth >= _ONE_SIDED_DEPTH)
