"""Inputs to trace a model on, chosen by the kind of its main input, and their dynamic axes."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch

from relayq.errors import Error

# No two are alike, so that tracing takes none for another.
BATCH, TOKENS, PAST, SEQUENCE = 2, 3, 5, 7
_SAMPLES, _SIDE = 16000, 224


class Example(NamedTuple):
    tensor: Any
    axes: dict[int, str]


def token_ids(length: int, name: str, value: int = 0) -> Example:
    return Example(torch.full((BATCH, length), value), {0: "batch", 1: name})


def encoder_examples(model: Any, tokenizer: Any, *, is_padded: bool) -> dict[str, Example]:
    """With `is_padded`, text comes with its mask, and with its segments if it has any."""
    name, config = model.main_input_name, model.config
    if name == "input_ids":
        examples = {name: token_ids(SEQUENCE, "sequence")}
        given = getattr(tokenizer, "model_input_names", ("attention_mask", "token_type_ids"))
        taken = inspect.signature(model.forward).parameters
        for other, value in ("attention_mask", 1), ("token_type_ids", 0):
            if is_padded and other in given and other in taken:
                examples[other] = token_ids(SEQUENCE, "sequence", value)
        return examples
    axes = {0: "batch"}
    if name == "input_values":
        shape, axes[1] = [_SAMPLES], "samples"
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif name == "pixel_values":
        config = getattr(config, "encoder", config)
        size: Any = getattr(config, "image_size", None) or _SIDE
        shape = [
            getattr(config, "num_channels", 3),
            *([size] * 2 if isinstance(size, int) else size),
        ]
    else:
        raise Error(
            f"from_transformers has no example of the input {name!r} of {type(model).__name__}; "
            "give one to from_pytorch"
        )
    return {name: Example(torch.zeros(BATCH, *shape), axes)}
