"""The Hugging Face front end. Its packages are loaded by the first call, not by this import."""

from typing import Any

from relayq.errors import require_extra
from relayq.host import file_kinds
from relayq.ir import Array, IRModule


def from_transformers(model: Any, *, tokenizer: Any = None) -> tuple[IRModule, dict[str, Array]]:
    """Import a hub name, a folder or a `PreTrainedModel` as a module and its weights.

    A model that generates text has its key-value cache as state. The module keeps `tokenizer`, or
    else the one that lies with the model's files. No code from those files runs.
    """
    with file_kinds.expecting(file_kinds.TRANSFORMERS, model):
        require_extra("from_transformers", "transformers", "transformers", "torch", "onnxscript")
        from relayq.frontend.transformers.importer import import_model  # noqa: PLC0415 - slow to load

        return import_model(model, tokenizer)
