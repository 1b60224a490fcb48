"""Text to token ids and back, with the tokenizer that a module holds."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from relayq.api.model import Model
from relayq.errors import Error, require_extra
from relayq.ir import IRModule, require_module
from relayq.ir.language import VOCABULARY, Vocabulary

MAX_TOKENIZER_BYTES = 128 << 20


class Tokenizer:
    """The tokenizer of a module from `from_transformers`, or of its build.

    It may take up to 128 MiB. Its chat template runs in Jinja's sandbox.
    """

    def __init__(self, model: Model | IRModule) -> None:
        mod = model._recipe[0] if isinstance(model, Model) else require_module(model)
        if VOCABULARY not in mod.attrs:
            raise Error(
                "the model holds no tokenizer: import it with from_transformers, from files that "
                "have one or with tokenizer=..."
            )
        require_extra("text", "text", "tokenizers", "jinja2")
        import tokenizers  # noqa: PLC0415 - an extra

        self._vocabulary = Vocabulary(*mod.attrs[VOCABULARY])
        try:
            packed = self._vocabulary.tokenizer.tobytes()
            self._inner = tokenizers.Tokenizer.from_buffer(
                zlib.decompressobj().decompress(packed, MAX_TOKENIZER_BYTES)
            )
        except (zlib.error, ValueError) as problem:
            raise Error(
                f"the tokenizer is damaged, or over {MAX_TOKENIZER_BYTES:,} bytes: {problem}"
            ) from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self._new_stream = tokenizers.decoders.DecodeStream

    @property
    def has_chat_template(self) -> bool:
        return bool(self._vocabulary.chat_template)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A special token that the text spells out becomes that token."""
        try:
            return list(self._inner.encode(text, add_special_tokens=add_special_tokens).ids)
        except (TypeError, UnicodeError):
            raise Error(f"expected Unicode text, not {text!a:.40}") from None

    def chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """A prompt for the assistant's next turn. `variables` go to the chat template."""
        from relayq.language.chat import render  # noqa: PLC0415 - it loads an extra

        _, template, special_tokens = self._vocabulary
        if not template:
            raise Error("the model has no chat template: it continues text, from `encode`")
        if not isinstance(messages, Sequence) or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise Error("messages must be a list such as [{'role': 'user', 'content': 'Hello'}]")
        given = {"messages": messages, "add_generation_prompt": True, "tools": None}
        text = render(template, dict(special_tokens) | given | variables)
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are left out."""
        try:
            return str(self._inner.decode(list(ids)))
        except (TypeError, OverflowError):
            raise Error(f"expected a list of token ids, not {ids!r:.40}") from None

    def stream(self, ids: Iterable[int], *, after: Sequence[int] = ()) -> Iterator[str]:
        """The text in pieces, as the tokens come. One character may take several.

        `after` is the prompt that the text goes on from, which decides a first space.
        """
        decoder = self._new_stream(list(after), skip_special_tokens=True)
        return filter(None, (decoder.step(self._inner, token) for token in ids))
