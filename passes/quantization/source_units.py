"""The gains that smoothing and equalization put inside a model, so that users need not see them.

A scale in the source model's units is the one in the graph divided by its gain.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from relayq.ir import Array, IRModule
from relayq.passes.quantization.attributes import GAINS
from relayq.passes.quantization.layers import find_layers

# What a gain calls the weights of a layer, after the layer's name.
_WEIGHTS = "~weights"


class Gain(NamedTuple):
    tensor: str
    readers: tuple[str, ...]  # the layers that read it
    by_channel: Array


def with_gains(mod: IRModule, gains: Iterable[Gain]) -> IRModule:
    recorded = (*mod.attrs.get(GAINS, ()), *gains)
    return mod.with_attrs(**{GAINS: recorded}) if recorded else mod


def with_source_scales(
    mod: IRModule, scales: Iterable[tuple[str, Array, Array | float]]
) -> IRModule:
    """Record the gains that show each named layer with this weight scale and this input scale.

    An exported file holds scales like these, since its gains are part of the layers beside them.
    """
    functions = mod.functions.values()
    layers = {layer.name: layer.nodes[0].attrs for f in functions for layer in find_layers(f)}
    gains = []
    for name, weights, inputs in scales:
        attrs = layers.get(name, {})
        if attrs.get("input_scale") is None:
            continue
        with np.errstate(all="ignore"):
            if np.ndim(inputs):
                gains.append(Gain("", (name,), attrs["input_scale"] / np.asarray(inputs, float)))
            if np.size(weights) == np.size(attrs["weight_scale"]):
                inner = np.reshape(attrs["weight_scale"], np.shape(weights)).astype(float)
                gains.append(Gain(name + _WEIGHTS, (), np.asarray(inner / weights)))
    return with_gains(mod, gains)


class SourceUnits:
    """Converts the scales of one module."""

    def __init__(self, mod: IRModule) -> None:
        gains = [Gain(*entry) for entry in mod.attrs.get(GAINS, ())]
        self.tensor_gains = {gain.tensor: gain.by_channel for gain in gains}
        self._input_gains = {name: gain.by_channel for gain in gains for name in gain.readers}

    def input_scale(self, layer: str, scale: float) -> float | Array:
        gain = self._input_gains.get(layer)
        return scale if gain is None else _divided(scale, gain.ravel())

    def weight_scale(self, layer: str, scale: Array) -> Array:
        gain = self.tensor_gains.get(layer + _WEIGHTS)
        if gain is None or gain.size != scale.size:
            return scale
        return _divided(scale, gain.reshape(scale.shape))


def _divided(scale: float | Array, gain: Array) -> Array:
    return np.asarray(scale / gain.astype(np.float64), np.float32)
