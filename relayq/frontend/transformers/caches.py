"""A model's key-value cache, as plain inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers import cache_utils

from relayq.errors import Error
from relayq.frontend.pytorch.tracing import explained
from relayq.frontend.transformers.examples import BATCH, PAST, Example
from relayq.ir.language import LOGITS

OLD, NEW = "past", "present"
_PARTS = ("key", "value")
_OF_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class _Layer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Never asks whether it is empty, which a trace would keep as a condition.

    It keeps every position. A model with a sliding window masks those that it does not want.
    """

    def __init__(self, keys: Any = None, values: Any = None) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if self.keys is not None:
            keys, values = torch.cat([self.keys, keys], -2), torch.cat([self.values, values], -2)
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> Any:
        return 0 if self.keys is None else self.keys.shape[-2]


class WithPlainCache(torch.nn.Module):  # type: ignore[misc]
    """Takes `past.0.key` and so on, and gives the logits, then `present.0.key` and so on."""

    INNER = "model"

    def __init__(self, model: Any, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.training = model, False
        with explained(f"{type(model).__name__} fails on an example"), torch.no_grad():
            cache = getattr(model(**inputs, use_cache=True), "cache", None)
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
        if not layers or any(type(layer) not in _OF_ATTENTION for layer in layers):
            raise Error(
                f"{type(model).__name__} keeps something other than attention's keys and values "
                "between tokens, which from_transformers does not support"
            )
        self._count, self._has_encoder = len(layers), hasattr(cache, "cross_attention_cache")
        self.examples = {
            f"{OLD}.{index}.{part}": Example(
                x.new_zeros(BATCH, x.shape[1], PAST, x.shape[3]), {0: "batch", 2: OLD}
            )
            for index, layer in enumerate(layers)
            for part, x in zip(_PARTS, (layer.keys, layer.values), strict=True)
            if x is not None
        }

    @property
    def state(self) -> dict[str, str]:
        return {NEW + name.removeprefix(OLD): name for name in self.examples}

    def forward(self, **inputs: Any) -> dict[str, Any]:
        indices = range(self._count)
        layers = [_Layer(*(inputs.pop(f"{OLD}.{n}.{p}", None) for p in _PARTS)) for n in indices]
        cache = _cache(layers)
        if self._has_encoder:  # its keys are computed in each call, and `generate` hoists them
            cache = cache_utils.EncoderDecoderCache(cache, _cache([_Layer() for _ in indices]))
        results = {LOGITS: self.model(**inputs, cache=cache, use_cache=True).logits}
        for index, layer in enumerate(layers):
            for part, x in zip(_PARTS, (layer.keys, layer.values), strict=True):
                results[f"{NEW}.{index}.{part}"] = x
        return results


def _cache(layers: list[_Layer]) -> Any:
    cache = cache_utils.DynamicCache()
    cache.layers = layers
    return cache
