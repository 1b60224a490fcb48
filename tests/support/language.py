"""Tiny language models. Those built by hand need no extra."""

import zlib

import numpy as np
import pytest

import relayq
from relayq import nn, ops
from relayq.ir import Function, IRModule, symbol
from relayq.ir.language import LANGUAGE, VOCABULARY, Language, Vocabulary
from relayq.runtime.state import with_state

WORDS, WIDTH, CONTEXT, START, END = 259, 32, 96, 1, 2
SPECIAL = ("<pad>", "<s>", "</s>")
TEMPLATE = """{% for message in messages %}
  {% if message.role not in ("system", "user", "assistant") %}
    {{ raise_exception("no such role") }}
  {% endif %}
{{ bos_token }}{{ message.role[0] }}:{% generation %}{{ message.content }}{% endgeneration %}
{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}a:{% endif %}"""


def _weights(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape) / shape[-1] ** 0.5
    return relayq.const(values, "float32")


def _attend(queries, keys, values, mask=None):
    scores = nn.batch_matmul(queries, keys) * WIDTH**-0.5
    weights = nn.softmax(scores if mask is None else scores + mask)
    return nn.batch_matmul(weights, values, transpose_b=False)


def tiny(has_encoder=False, **settings):
    """One causal layer. With an encoder, it also attends to the rows of `sound`."""
    ids = relayq.var("ids", shape=("batch", "tokens"), dtype="int64")
    past = [relayq.var(name, shape=("batch", "past", WIDTH)) for name in ("keys", "values")]
    before, tokens = symbol("past"), symbol("tokens")
    places = ops.iota(size=before + tokens)
    own = ops.strided_slice(places, begin=[before], shape=[tokens], steps=[1])
    is_later = relayq.greater(places, relayq.expand_dims(own, 1))
    mask = relayq.cast(is_later, "float32") * -1e9
    x = ops.take(_weights(0, WORDS, WIDTH), ids, axis=0)
    x = ops.rms_norm(x + ops.take(_weights(1, CONTEXT, WIDTH), own, axis=0))
    queries, *new = (nn.dense(x, _weights(n, WIDTH, WIDTH)) for n in (2, 3, 4))
    keys, values = (relayq.concatenate(pair, 1) for pair in zip(past, new, strict=True))
    x = x + _attend(queries, keys, values, mask) * 3
    sound = [relayq.var("sound", shape=("batch", "frames", 8))] * has_encoder
    if has_encoder:
        heard = nn.relu(nn.dense(sound[0], _weights(5, WIDTH, 8)))
        x = x + _attend(x, *(nn.dense(heard, _weights(n, WIDTH, WIDTH)) for n in (6, 7))) * 3
    logits = nn.dense(ops.rms_norm(x), _weights(8, WORDS, WIDTH) * 3)
    main = Function([*sound, ids, *past], [logits, keys, values], ["logits", "k", "v"])
    language = Language("ids", CONTEXT, [START], [END], [], [], 1.0)._replace(**settings)
    return with_state(IRModule({"main": main}, {LANGUAGE: language}), {"k": "keys", "v": "values"})


def byte_tokenizer():
    """A token for each byte, after the special ones."""
    tokenizers = pytest.importorskip("tokenizers")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    numbers = {token: number for number, token in enumerate([*SPECIAL, *letters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    return tokenizer


def with_tokenizer(mod, template=TEMPLATE, tokenizer=None):
    pytest.importorskip("jinja2")
    text = (tokenizer or byte_tokenizer()).to_str()
    packed = np.frombuffer(zlib.compress(text.encode()), np.uint8)
    special = [("bos_token", "<s>"), ("eos_token", "</s>")]
    return mod.with_attrs(**{VOCABULARY: Vocabulary(packed, template, special)})


def save_tiny_llama(folder):
    """As a repository of the hub holds a chat model."""
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=1, max_position_embeddings=160, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **special)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
