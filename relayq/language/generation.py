"""Generating tokens, one after another."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from relayq.api.model import Model
from relayq.errors import Error, listed
from relayq.ir import Array
from relayq.ir.language import encoder_inputs, language_of, words_of
from relayq.language.decoder import Decoder, Reader
from relayq.language.sampling import Sampler, apply_rules, require_count

_decoders: weakref.WeakKeyDictionary[Model, Decoder] = weakref.WeakKeyDictionary()


def generate(
    model: Model,
    ids: Iterable[int],
    *,
    max_new_tokens: int,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Iterable[int] | None = None,
    encoder_inputs: Mapping[str, Any] | None = None,
) -> Iterator[int]:
    """The tokens that follow `ids`, each as soon as it is known. Its first call compiles.

    A prompt longer than the context is an error, and an answer ends where it fills the context.
    Of a model's own settings it follows the start, end and suppressed tokens and the repetition
    penalty, but not its sampling options, beams, least lengths or bans on n-grams.

    Args:
        temperature: 0 takes the likeliest token, and more samples.
        top_k: Samples among so many of the likeliest.
        top_p: Samples among the fewest that have this probability together.
        seed: Repeats a sample.
        stop: Such a token is yielded, and is the last. By default, the model's end tokens.
        encoder_inputs: By name, for an encoder-decoder. Its start token is added if `ids` lack it.
    """
    sampler = Sampler(temperature, top_k, top_p, seed)
    return Session(model, encoder_inputs).generate(ids, max_new_tokens, sampler, stop)


class Session:
    """One sequence at a time. A prompt that goes on from the last is not read again."""

    def __init__(self, model: Model, inputs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(model, Model):
            kind = type(model).__name__
            raise Error(f"generate takes a model from relayq.build, not {kind}")
        mod = model._recipe[0]
        if (language := language_of(mod)) is None:
            raise Error(
                "the model cannot generate: import a language model with "
                "relayq.frontend.from_transformers, or `relayq quantize HUB/NAME`"
            )
        self.language, self._model, self._inputs = language, model, inputs or {}
        self._needs = encoder_inputs(mod, language)
        if not isinstance(self._inputs, Mapping) or any(x not in self._inputs for x in self._needs):
            raise Error(f"encoder_inputs must be a dict with an array for {listed(self._needs)}")
        if self._inputs and not self._needs:
            raise Error("the model has no encoder, so it takes no encoder_inputs")
        self._words = words_of(mod)
        self._read: Reader | None = None
        self._cached: list[int] = []

    def generate(
        self, ids: Iterable[int], count: int, sampler: Sampler, stop: Iterable[int] | None = None
    ) -> Iterator[int]:
        require_count("max_new_tokens", count, 0)
        tokens, context = self._prompt(ids), self.language.context
        if context is not None:
            if len(tokens) > context:
                raise Error(
                    f"the prompt has {len(tokens):,} tokens, but the model's context length is "
                    f"{context:,}"
                )
            count = min(count, context + 1 - len(tokens))  # the last is never read
        ends = self.language.end if stop is None else _whole_numbers(stop, "stop")
        return self._tokens(tokens, count, sampler, set(ends))

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        tokens, start = _whole_numbers(ids, "ids"), list(self.language.start)
        if not tokens or (self._needs and tokens[:1] != start[:1]):
            tokens = start + tokens
        if not tokens:
            raise Error("the prompt is empty, and the model has no token to start with")
        for token in min(tokens), max(tokens):
            if not 0 <= token < self._words:
                raise Error(f"ids has the token {token}, but the model has 0 to {self._words - 1}")
        return tokens

    def _tokens(
        self, tokens: list[int], count: int, sampler: Sampler, ends: Container[int]
    ) -> Iterator[int]:
        for index in range(count):
            logits = self._logits(tokens)
            apply_rules(logits, self.language, tokens, is_first=not index)
            tokens.append(sampler(logits))
            yield tokens[-1]
            if tokens[-1] in ends:
                return

    def _logits(self, tokens: list[int]) -> Array:
        read, done = self._read, len(self._cached)
        if read is None or done >= len(tokens) or tokens[:done] != self._cached:
            read, done = self._decoder().reader(self._inputs), 0
        self._read = None  # an interrupt may leave a part of the tokens in the cache
        logits: Array = read(np.array([tokens[done:]]))[0]
        self._read, self._cached = read, tokens.copy()
        return logits

    def _decoder(self) -> Decoder:
        if self._model not in _decoders:
            mod, target, threads = self._model._recipe
            _decoders[self._model] = Decoder(mod, self.language, target, threads)
        return _decoders[self._model]


def _whole_numbers(values: Iterable[int], name: str) -> list[int]:
    try:
        return list(map(operator.index, values))
    except TypeError:
        hint = "; relayq.Tokenizer(model) makes them from text" * isinstance(values, str)
        raise Error(f"{name} must be a flat list of token ids, not {values!r:.40}{hint}") from None
