"""Calibration text, as token ids."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from relayq.errors import Error
from relayq.ir import Array, IRModule, fixed
from relayq.language.decoder import Decoder
from relayq.language.sampling import Sampler
from relayq.runtime.language import LOGITS, Language

_PASSAGES, _TOKENS = 16, 256


def _length(language: Language) -> int:
    return min(_TOKENS, language.context or _TOKENS)


def written_by(mod: IRModule, language: Language) -> list[Array]:
    """Text that the float model finds likely. Half starts from a random word, for variety."""
    (words,) = fixed(mod.main.outputs[mod.main.output_names.index(LOGITS)].shape[-1:])
    read, sample = Decoder(mod, language, "cpu", None).reader({}), Sampler(1, top_p=0.95, seed=0)
    ids = np.random.default_rng(0).integers(words, size=(_PASSAGES, _length(language)))
    start = [token for token in language.start if 0 <= token < words][: ids.shape[1] - 1]
    ids[:, : len(start)] = start
    for end in tqdm(range(1, ids.shape[1]), "writing text", disable=None, leave=False):
        logits = read(ids[:, end - 1 : end])
        if end >= len(start):
            step = 2 if end == len(start) else 1
            ids[::step, end] = list(map(sample, logits[::step]))
    return list(ids[:, None])


def cut_from(tokens: Sequence[int], prefix: Sequence[int], language: Language) -> list[Array]:
    """Evenly spaced passages of a text. Each starts with the tokenizer's own `prefix`."""
    if len(tokens) < _PASSAGES:
        raise Error(f"the calibration text has only {len(tokens)} tokens: give a few pages")
    length = min(_length(language) - len(prefix), len(tokens) // 4)
    count = min(_PASSAGES, len(tokens) // length)
    starts = np.linspace(0, len(tokens) - length, count, dtype=int)
    return [np.array([[*prefix, *tokens[start : start + length]]]) for start in starts]
