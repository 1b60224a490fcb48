"""A model and its tokenizer, from the hub or a folder, read as data."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from relayq.errors import Error
from relayq.host.files import as_path, open_input, quoted
from relayq.ir.language import Vocabulary

_AS_DATA = {"trust_remote_code": False}


def load_model(source: Any) -> Any:
    if isinstance(source, transformers.PreTrainedModel):
        return source
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise Error(f"from_transformers takes a hub name, a folder or a model, not {kind}")
    if as_path(source).is_file():
        raise Error(f"{quoted(source)} is a file: name the folder that holds config.json")
    for weights in as_path(source).glob("model*.safetensors"):
        with open_input(weights, "the file"):  # a clone may have only pointers to them
            pass
    with _reading(f"the model {quoted(source)}"):
        config = transformers.AutoConfig.from_pretrained(source, **_AS_DATA)
        if getattr(config, "quantization_config", None):
            raise Error("it is quantized already; name the float model that it was made from")
        # The file's own choice of attention may name kernels to download.
        model, report = _class_for(config).from_pretrained(
            source,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
            **_AS_DATA,
        )
        if missing := sorted(report["missing_keys"]):  # they would be random
            raise Error(f"its files lack {len(missing)} of its weights, such as {missing[0]!r}")
    return model


def _class_for(config: Any) -> Any:
    """The class that saved the weights, and so has their head."""
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    classes = (x for x in named if isinstance(x, type))
    models = (x for x in classes if issubclass(x, transformers.PreTrainedModel))
    return next(models, transformers.AutoModel)


def tokenizer_beside(model: Any) -> Any:
    """None for a model that was made in memory, or whose files have no tokenizer."""
    with contextlib.suppress(Error), _reading("the tokenizer"):
        if model.name_or_path:
            found = transformers.AutoTokenizer.from_pretrained(model.name_or_path, **_AS_DATA)
            # With no files of its own, a tokenizer is made up from a few special tokens.
            is_real = len(found) > 2 * len(found.all_special_ids) + 1
            return found if is_real and hasattr(found, "backend_tokenizer") else None
    return None


def vocabulary(tokenizer: Any) -> Vocabulary:
    if not hasattr(tokenizer, "backend_tokenizer"):
        kind = type(tokenizer).__name__
        raise Error(f"the tokenizer must be one that `tokenizers` runs, and {kind} is not")
    packed = zlib.compress(tokenizer.backend_tokenizer.to_str().encode(), 9)
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    named = [pair for pair in tokenizer.special_tokens_map.items() if isinstance(pair[1], str)]
    return Vocabulary(np.frombuffer(packed, np.uint8), template, named)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as problem:  # each of the readers beneath has exceptions of its own
        reason = str(problem).strip().partition("\n")[0]
        if "trust_remote_code" in str(problem):
            reason = "it needs code of its own; load it yourself, and pass the model"
        raise Error(f"cannot load {what}: {reason}") from problem
