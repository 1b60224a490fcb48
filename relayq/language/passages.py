"""Calibration text, as token ids."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from relayq.errors import Error
from relayq.ir import Array, IRModule
from relayq.ir.language import TEXT, Language, encoder_inputs, words_of
from relayq.language.decoder import Decoder, Reader
from relayq.language.sampling import Sampler, apply_rules

_PASSAGES, _TOKENS = 16, 256
_ANSWER_TOKENS = 64  # of an encoder-decoder

Feed = dict[str, Array]


def _length(language: Language) -> int:
    return min(_TOKENS, language.context or _TOKENS)


def written_by(mod: IRModule, language: Language) -> list[Feed]:
    """Text that the float model finds likely. An encoder reads what random words gave."""
    decoder = Decoder(mod, language, "cpu", None)
    if not encoder_inputs(mod, language):
        return _feeds({language.ids: _write(decoder.reader({}), language, _noise(mod, language))})
    noise = _noise(mod, language)[:, :_ANSWER_TOKENS]
    sources = _write(decoder.reader({TEXT: noise}), language, noise)
    return _answered(decoder, language, sources[:, len(language.start) :], noise)


def from_text(
    mod: IRModule, language: Language, tokens: Sequence[int], prefix: Sequence[int]
) -> list[Feed]:
    """Evenly spaced passages, after the tokenizer's own `prefix`. An encoder's get answers."""
    if len(tokens) < _PASSAGES:
        raise Error(f"the calibration text has only {len(tokens)} tokens: give a few pages")
    length = min(_length(language) - len(prefix) - 1, len(tokens) // 4)
    starts = np.linspace(0, len(tokens) - length, min(_PASSAGES, len(tokens) // length), dtype=int)
    ids = np.array([[*prefix, *tokens[start : start + length]] for start in starts])
    if not encoder_inputs(mod, language):
        return _feeds({language.ids: ids})
    noise = _noise(mod, language)[: len(ids), :_ANSWER_TOKENS]
    return _answered(Decoder(mod, language, "cpu", None), language, ids, noise)


def _noise(mod: IRModule, language: Language) -> Array:
    return np.random.default_rng(0).integers(words_of(mod), size=(_PASSAGES, _length(language)))


def _answered(decoder: Decoder, language: Language, sources: Array, noise: Array) -> list[Feed]:
    ended = np.c_[sources, np.tile(np.array(language.end[:1], int), (len(sources), 1))]
    answers = _write(decoder.reader({TEXT: ended}), language, noise)
    return _feeds({TEXT: ended, language.ids: answers})


def _write(read: Reader, language: Language, noise: Array) -> Array:
    """Rows of ids that never end. Half go on from the first word of their noise, for variety."""
    ids, sample = noise.copy(), Sampler(1, top_p=0.95, seed=0)
    start = language.start[: ids.shape[1] - 1]
    ids[:, : len(start)] = start
    endless = language._replace(suppressed=[*language.suppressed, *language.end])
    for end in tqdm(range(1, ids.shape[1]), "writing text", disable=None, leave=False):
        logits = read(ids[:, end - 1 : end])
        if end < len(start):
            continue
        for row in range(0, len(ids), 2 if end == len(start) else 1):
            apply_rules(logits[row], endless, ids[row, :end].tolist(), is_first=False)
            ids[row, end] = sample(logits[row])
    return ids


def _feeds(rows: Feed) -> list[Feed]:
    samples = zip(*(ids[:, None] for ids in rows.values()), strict=True)
    return [dict(zip(rows, sample, strict=True)) for sample in samples]
