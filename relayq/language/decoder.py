"""A language model, built for giving the logits of the next token."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from relayq.api.model import Model
from relayq.backend import compile_function
from relayq.backend.guarded import warn_of_range
from relayq.ir import Array, IRModule
from relayq.ir.function import FALLBACK, STATE
from relayq.ir.language import LOGITS, Language, encoder_inputs
from relayq.passes.decoding import hoist, with_last_logits
from relayq.passes.quantization.bounds import bounds_of, with_range_check
from relayq.passes.simplification import Simplify
from relayq.runtime.feeds import Signature

# A prompt is read in parts, because a mask grows with the square of its length.
_PART_TOKENS = 512

# Adds ids, as (batch, tokens), to a cache of its own, and gives logits, as (batch, words).
Reader = Callable[[Array], Array]


class Decoder:
    """It computes only the last token's logits, and runs an encoder once for each sequence."""

    def __init__(self, mod: IRModule, language: Language, target: str, threads: int | None) -> None:
        self._recipe, self._ids = (mod, language, target, threads), language.ids
        step, self._encoder = with_last_logits(mod.main), None
        if steady := encoder_inputs(mod, language):
            encoder, step = hoist(Simplify().run(step), steady)
            self._signature, self._hoisted = Signature(encoder), encoder.output_names
            self._bounds = bounds_of(mod)
            checked = with_range_check(encoder, self._bounds)
            self._encoder = compile_function(checked, target, threads)
        self._step = Model(IRModule({"main": step}, {STATE: mod.attrs[STATE]}), target, threads)

    def reader(self, inputs: Mapping[str, Any]) -> Reader:
        """`inputs` are the encoder's."""
        feed: dict[str, Array] = {}
        if self._encoder:
            arrays = self._signature.arrays(inputs)
            broken, *results = self._encoder(arrays)
            if broken.any():
                warn_of_range(self._bounds, broken)
                return self._fallback.reader(inputs)
            names = (*self._signature.names, *self._hoisted)
            feed = dict(zip(names, (*arrays, *results), strict=True))
        stream = self._step.stream()

        def read(ids: Array) -> Array:
            for start in range(0, ids.shape[1], _PART_TOKENS):
                outputs = stream.run({**feed, self._ids: ids[:, start : start + _PART_TOKENS]})
            return outputs[LOGITS][:, 0]

        return read

    @functools.cached_property
    def _fallback(self) -> Decoder:
        attrs = self._recipe[0].attrs
        return Decoder(
            IRModule({"main": attrs[FALLBACK]}, {STATE: attrs[STATE]}), *self._recipe[1:]
        )
