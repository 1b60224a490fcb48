"""Convolution of any rank, stride, padding, dilation and grouping, and its transposed form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from relayq import ops
from relayq.ir import Array, Dim, Node, dims, fixed
from relayq.kernels.common.kernel import Call, Launch, has_fixed_weights, launch
from relayq.kernels.common.strided import Strided
from relayq.kernels.common.windows import (
    Slide,
    as_pixel_rows,
    phase_slide,
    pixels_are_rows,
    taps_of,
)
from relayq.kernels.cpu import blocking
from relayq.kernels.cpu.builder import DOT_BYTES
from relayq.kernels.cpu.gemm import GemmCode, Panels
from relayq.kernels.cpu.indirection import Indirection, Tiling
from relayq.kernels.cpu.kernel import Kernel
from relayq.kernels.cpu.microkernel import LayerWeights, Packed
from relayq.kernels.cpu.packing import for_input, join_groups, pack_panels
from relayq.ops import qnn
from relayq.ops.windows import window_axes
from relayq.runtime.expressions import product
from relayq.runtime.views import View


class _Windowed(Kernel):
    """A matrix product whose rows are pixels, and whose depth runs through a window's taps."""

    packed = (1,)
    code: GemmCode

    @staticmethod
    def supports(anchor: Node) -> bool:
        return has_fixed_weights(anchor) and anchor.attrs["channels_last"]

    def allows_outer_axes(self, view: View) -> bool:
        return pixels_are_rows(view)

    def _grouped_weights(self) -> Array:
        """(groups, outputs, *window, inputs)."""
        weights = self.anchor.inputs[1].value
        flat = weights.reshape(*weights.shape[:2], -1)
        joined = join_groups(flat, self.anchor.attrs["groups"], self.isa.lanes)
        dtype, zero_point = self.anchor.inputs[0].dtype, self.anchor.attrs.get("zero_point", 0)
        joined, self._zero_point = for_input(joined, dtype, zero_point, self.isa)
        return joined.reshape(*joined.shape[:2], *weights.shape[2:], joined.shape[-1])

    def _choose_code(self, weights: Array, pixels: Dim | None = None) -> None:
        data = self.anchor.inputs[0]
        self._groups, self._columns = weights.shape[:2]
        self._depth_bytes = weights.shape[-1] * weights.itemsize
        # Pad with the zero point: it is the code for 0.0.
        padding = np.full(weights.shape[2:], self.anchor.attrs.get("zero_point", 0), data.dtype)
        self._padding = self.constants.add(padding).address
        height, vectors = blocking.tile_shape(self._columns, data.dtype, self.isa, pixels)
        ragged = self._columns % (vectors * self.isa.lanes) > 0
        spare = self._depth_bytes % DOT_BYTES
        microkernel = self.isa.microkernel(data.dtype)
        self.code = GemmCode(
            microkernel, height, vectors, self.epilogue, ragged, True, spare_bytes=spare
        )

    def _layer(self, weights: Array) -> LayerWeights:
        taps = math.prod(weights.shape[2:-1])
        flat = weights.reshape(self._groups, self._columns, taps, weights.shape[-1])
        panels = pack_panels(flat, self.code.vectors, self.isa, self._zero_point)
        sizes = (self._depth_bytes, self._columns, self._zero_point)
        return LayerWeights(panels, *sizes, self.is_dynamic, self._groups, is_windowed=True)

    def _pack(self, layer: LayerWeights) -> Packed:
        return self.code.microkernel.pack(layer, self.isa, self.constants)

    def _launch(self, call: Call, slides: Sequence[Slide], packed: Packed) -> Launch:
        weights, more = packed
        (image,), result = call.inputs, call.results[0]
        count, steps, width = fixed(weights.shape)
        sizes = (result.shape[0], product(slide.positions for slide in slides))
        work = blocking.Work(sizes, count, steps, image.nbytes)
        grid, step = blocking.divide(self.code, self.isa, work, call.threads)
        panels = Panels(
            Strided.of(weights.address, ()),
            panel_bytes=steps * width * DOT_BYTES,
            depth_bytes=self._depth_bytes,
            group_panels=count // self._groups,
            group_columns=self._columns,
            group_bytes=self._depth_bytes,
            prefetch_step=step,
        )
        inputs = Strided.of(image.address, (image.strides[0], 0))
        results = [Strided.of(r.address, as_pixel_rows(r).strides[:2]) for r in call.results]
        adds_nothing = self.code.microkernel.may_skip(self._zero_point, self.isa)
        tiling = Tiling(self.code.height, self._depth_bytes, skips_padding=int(adds_nothing))
        indirection = Indirection.of(call, slides, tiling, self._padding)
        more += (*self.code.scratch(call, steps, self.isa),)
        return launch(self.code, grid.tasks, grid, panels, inputs, *results, indirection, *more)


class Conv(_Windowed):
    ops = (ops.conv, qnn.conv)

    def prepare(self) -> None:
        weights = self._grouped_weights()
        last = window_axes(weights.shape[2:-1], **self.anchor.attrs)[-1]
        # With nothing between them, the taps of a window's row are one longer run of inputs.
        adjacent = (last.before, last.after, last.dilation, len(weights)) == (0, 0, 1, 1)
        self._joins_taps = adjacent and last.taps > 1
        if self._joins_taps:
            weights = weights.reshape(*weights.shape[:-2], 1, -1)
        self._choose_code(weights, dims.product(self.anchor.shape[1:-1]))
        layer = self._layer(weights)
        self.code = self.code.fitted(layer)
        self._packed = self._pack(layer)

    def reads(self, position: int, view: View) -> bool:
        return view.is_contiguous(2 if self._joins_taps else 1)

    def launches(self, call: Call) -> Iterator[Launch]:
        axes = window_axes(self.anchor.inputs[1].shape[2:], **call.attrs)
        slides = list(map(Slide.of, axes, call.results[0].shape[1:-1]))
        if self._joins_taps:
            slides[-1] = slides[-1]._replace(taps=1)
        yield self._launch(call, slides, self._packed)


class ConvTranspose(_Windowed):
    """Outputs a stride apart use the same taps, so each such phase is a plain convolution."""

    ops = (ops.conv_transpose, qnn.conv_transpose)

    def prepare(self) -> None:
        weights = self._grouped_weights()
        self._choose_code(weights)
        axes = window_axes(weights.shape[2:-1], **self.anchor.attrs)
        self._phases = {}
        for phases in itertools.product(*(range(axis.stride) for axis in axes)):
            kept = weights
            for position, (axis, phase) in enumerate(zip(axes, phases, strict=True), 2):
                kept = kept.take(np.array(taps_of(axis, phase), np.intp), position)
            self._phases[phases] = self._pack(self._layer(kept))

    def launches(self, call: Call) -> Iterator[Launch]:
        axes = window_axes(self.anchor.inputs[1].shape[2:], **call.attrs)
        for phases, packed in self._phases.items():
            slides = list(map(phase_slide, axes, phases, call.results[0].shape[1:-1]))
            yield self._launch(call, slides, packed)
