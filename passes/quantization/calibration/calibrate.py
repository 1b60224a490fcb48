"""Calibrate: give the fake quantizers of an annotated graph their scales, from a profile."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from relayq import ops
from relayq.errors import Error
from relayq.ir import Function, IRModule, Node, transform
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.calibration.modes import MODES, wide_range
from relayq.passes.quantization.calibration.sharing import SharedRanges
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.profiling.profile import Profile, tensor_keys
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.scales import (
    QParams,
    Range,
    activation_qparams,
    global_qparams,
    wide_qparams,
)
from relayq.passes.quantization.traits import ceiling_of


class Calibrate:
    """It changes scales and nothing else. With no profile, every tensor gets the global scale."""

    def __init__(self, profile: Profile | None, config: QConfig) -> None:
        self._config = config
        self._profile = None if config.calibrate_mode == "global_scale" else profile
        # A search calibrates many graphs from one profile.
        self._best_range = functools.cache(
            lambda bits, seen: MODES[config.calibrate_mode](seen, config.narrowed(bits))
        )

    def __call__(self, annotated: IRModule) -> IRModule:
        if self._profile is None:
            return annotated.with_main(_with_qparams(annotated.main, self._global_qparams))
        tensors = _Tensors(annotated.main, self._profile)
        if missing := tensors.missing:
            raise Error(f"the profile has no range for {min(missing)!r}: pass the dataset instead")
        shared = self._shared(annotated.main, tensors)

        def chosen(quantizer: Node, own: QParams) -> QParams:
            if own.dtype == "uint8":
                low, high = shared[quantizer]
                if self._config.for_onnx:
                    high = min(high, _lowest_ceiling(quantizer.inputs[0]))
                return activation_qparams((low, high), self._config.narrowed(own.bits))
            limits = tensors.range(
                quantizer, lambda seen: wide_range(seen, own.bounds[1], self._config)
            )
            return wide_qparams(limits, own.bounds[1], self._config)

        return annotated.with_main(_with_qparams(annotated.main, chosen))

    def unfit_for_codes(self, annotated: IRModule) -> set[str]:
        """Keys of tensors that the profile lacks, or whose readers want very different ranges."""
        if self._profile is None:
            return set()
        tensors = _Tensors(annotated.main, self._profile)
        if tensors.missing:
            return tensors.missing
        return {
            tensors.keys.get(x, "") for x in self._shared(annotated.main, tensors).too_coarse
        } - {""}

    def _shared(self, annotated: Function, tensors: _Tensors) -> SharedRanges:
        def wish(quantizer: Node) -> Range:
            own = fake_quant.qparams_of(quantizer)
            assert own is not None
            return tensors.range(quantizer, functools.partial(self._best_range, own.bits))

        return SharedRanges(annotated, wish, tensors.is_pinned)

    def _global_qparams(self, quantizer: Node, own: QParams) -> QParams:
        if own.dtype == "uint8":
            return global_qparams(self._config.narrowed(own.bits))
        return wide_qparams((0, self._config.global_scale), own.bounds[1], self._config)

    def __repr__(self) -> str:
        return "Calibrate()"


class _Tensors:
    """What a profile has seen of the tensor under each static quantizer."""

    def __init__(self, annotated: Function, profile: Profile) -> None:
        function, self._plain = fake_quant.strip(annotated)
        keys = tensor_keys(function)
        quantizers = filter(fake_quant.static_qparams_of, annotated.nodes)
        self.keys = {x: keys[self._plain[x]] for x in quantizers if not self._plain[x].is_const}
        self.missing = set(self.keys.values()) - profile.tensors.keys()
        self._seen = profile.tensors

    def range(self, quantizer: Node, choose: Callable[[Statistics], Range]) -> Range:
        if quantizer not in self.keys:
            value = self._plain[quantizer].value
            return float(value.min(initial=0)), float(value.max(initial=0))
        seen = self._seen[self.keys[quantizer]]
        return seen.pinned or choose(seen)

    def is_pinned(self, quantizer: Node) -> bool:
        return quantizer in self.keys and self._seen[self.keys[quantizer]].pinned is not None


def _lowest_ceiling(x: Node) -> float:
    """Of an equalized ReLU6. Codes that end there need no clamp, which no runtime would fuse."""
    if x.op is ops.multiply and x.inputs[1].is_const and (ceiling := ceiling_of(x.inputs[0])):
        lowest = ceiling * float(x.inputs[1].value.min())
        return lowest if lowest > 0 else math.inf
    return math.inf


def _with_qparams(function: Function, chosen: Callable[[Node, QParams], QParams]) -> Function:
    def visit(node: Node, inputs: Sequence[Node]) -> Node:
        if own := fake_quant.static_qparams_of(node):
            return fake_quant.on_activation(inputs[0], chosen(node, own))
        return node.with_inputs(inputs)

    return transform(function, visit)
