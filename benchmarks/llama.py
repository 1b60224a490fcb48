"""llama.cpp as a peer, for a model with Llama's architecture.

pip compiles llama-cpp-python for this processor. conda-forge's llama.cpp uses SSE3 alone, and is no
fair peer.
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from benchmarks.workloads import Array

_CONTEXT = 2048
_silence = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_silence, None)


def write_quantized(model: Any, kind: str, target: Path) -> None:
    """`model` is that of transformers, and `kind` is Q8_0, Q4_0 and so on."""
    _write_float(model, source := target.with_name("float.gguf"))
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not write {target}")
    source.unlink()


def _write_float(model: Any, path: Path) -> None:
    config = model.config
    if config.model_type != "llama":
        raise ValueError(f"only Llama's weights are converted, and not {config.model_type}'s")
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(heads["q_proj"])
    file.add_head_count_kv(heads["k_proj"])
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("none")  # it is given ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        array = weight.detach().numpy()
        if count := heads.get(key.split(".")[-2]):  # its rotary embedding pairs neighbours
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        file.add_tensor(names.get_name(key, try_suffixes=(".weight",)), array)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = _CONTEXT, threads, threads
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_CONTEXT, 0, 1)

    def logits(self, ids: list[int]) -> Array:
        return self._last_logits(ids, 0, len(ids)).copy()

    def generate(self, ids: list[int], count: int) -> Iterator[int]:
        start = 0
        for _ in range(count):
            start, ids = start + len(ids), [int(self._last_logits(ids, start, 1).argmax())]
            yield ids[0]

    def _last_logits(self, ids: list[int], start: int, rows: int) -> Array:
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch = self._batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, i >= len(ids) - rows
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (rows, self._words))
