"""Language models: generating tokens, and text in and out."""

from relayq.language.generation import generate
from relayq.language.text import Tokenizer

__all__ = ["Tokenizer", "generate"]
