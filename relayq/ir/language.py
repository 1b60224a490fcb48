"""What a language model records beside its graph. Saved files hold these records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from relayq.ir import Array, IRModule, fixed
from relayq.ir.function import STATE

LANGUAGE, VOCABULARY = "language", "vocabulary"  # the module's attributes
LOGITS = "logits"  # the output, as (batch, tokens, vocabulary)
TEXT = "input_ids"  # an encoder's input, if it reads text


class Language(NamedTuple):
    """How the model is asked for one token after another."""

    ids: str  # the input that takes them; any other but the cache is an encoder's
    context: int | None  # the most tokens in a sequence
    start: Sequence[int]
    end: Sequence[int]
    suppressed: Sequence[int]
    suppressed_first: Sequence[int]
    repetition_penalty: float


class Vocabulary(NamedTuple):
    tokenizer: Array  # `tokenizer.json`, compressed by zlib
    chat_template: str | None
    special_tokens: Sequence[tuple[str, str]]  # the template's variables, such as `bos_token`


def language_of(mod: IRModule) -> Language | None:
    """None also for a part of a language model that cannot generate."""
    if LANGUAGE not in mod.attrs or STATE not in mod.attrs:
        return None
    language, main = Language(*mod.attrs[LANGUAGE]), mod.main
    has_ids = any(param.label == language.ids for param in main.params)
    return language if has_ids and LOGITS in main.output_names else None


def encoder_inputs(mod: IRModule, language: Language) -> list[str]:
    others = {language.ids, *(cache for _, cache in mod.attrs[STATE])}
    return [param.label for param in mod.main.params if param.label not in others]


def takes_only_text(mod: IRModule) -> bool:
    language = language_of(mod)
    return language is not None and encoder_inputs(mod, language) in ([], [TEXT])


def words_of(mod: IRModule) -> int:
    """The size of the vocabulary."""
    return fixed(mod.main.outputs[mod.main.output_names.index(LOGITS)].shape[-1:])[0]
