"""A model of `transformers` through the PyTorch front end, with no code for any architecture."""

from __future__ import annotations

import gc
import os
from collections.abc import Mapping
from typing import Any

from relayq.frontend.pytorch.conversion import Imported
from relayq.frontend.pytorch.sources import for_inference, import_module
from relayq.frontend.transformers import loading
from relayq.frontend.transformers.caches import WithPlainCache
from relayq.frontend.transformers.examples import TOKENS, Example, encoder_examples, token_ids
from relayq.ir.language import LANGUAGE, VOCABULARY, Language
from relayq.runtime.state import with_state

_CONTEXT_LENGTHS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def import_model(source: Any, tokenizer: Any) -> Imported:
    model = for_inference(loading.load_model(source))
    if tokenizer is None and (model.can_generate() or model.main_input_name == "input_ids"):
        tokenizer = loading.tokenizer_beside(model)
    attrs = {} if tokenizer is None else {VOCABULARY: loading.vocabulary(tokenizer)}
    if model.can_generate():
        mod, params = _import_decoder(model)
    else:
        mod, params = _traced(model, encoder_examples(model, tokenizer, is_padded=True))
    if isinstance(source, str | os.PathLike):  # caches and cycles would keep its weights
        model.to("meta")
        gc.collect()
    return mod.with_attrs(**attrs), params


def _import_decoder(model: Any) -> Imported:
    examples, ids = {}, "input_ids"
    if model.config.is_encoder_decoder:
        examples, ids = encoder_examples(model, None, is_padded=False), "decoder_input_ids"
    examples[ids] = token_ids(TOKENS, "tokens")
    decoder = WithPlainCache(model, {name: x.tensor for name, x in examples.items()})
    mod, params = _traced(decoder, examples | decoder.examples, WithPlainCache.INNER)
    return with_state(mod, decoder.state).with_attrs(**{LANGUAGE: _language(model, ids)}), params


def _traced(module: Any, examples: Mapping[str, Example], inner: str = "") -> Imported:
    tensors = {name: example.tensor for name, example in examples.items()}
    axes = {name: example.axes for name, example in examples.items()}
    return import_module(module, tensors, axes, inner)


def _language(model: Any, ids: str) -> Language:
    settings, config = model.generation_config, model.config.get_text_config(decoder=True)
    start = _tokens(settings.bos_token_id)
    if model.config.is_encoder_decoder:
        start = _tokens(settings.decoder_start_token_id) or start
        start += _tokens(settings.forced_bos_token_id)
    lengths = (getattr(config, name, None) for name in _CONTEXT_LENGTHS)
    return Language(
        ids,
        next((length for length in lengths if length and length > 0), None),
        [token for token in start if 0 <= token < config.vocab_size],
        _tokens(settings.eos_token_id),
        _tokens(settings.suppress_tokens),
        _tokens(settings.begin_suppress_tokens),
        float(settings.repetition_penalty or 1),
    )


def _tokens(setting: Any) -> list[int]:
    return [setting] if isinstance(setting, int) else list(map(int, setting or ()))
