"""Models of transformers import by one call, and generate what transformers does."""

import json

import numpy as np
import pytest

import relayq
from relayq.ir.language import LANGUAGE
from support import sqnr_db
from support.language import save_tiny_llama
from support.torch_models import torch

transformers = pytest.importorskip("transformers")

PROMPT = [1, 7, 30, 11, 5]
# Large weights, so that the tokens vary and depend on all that came before.
COMMON = {"vocab_size": 64, "initializer_range": 0.3, "pad_token_id": 0}
ENDS = {"bos_token_id": 1, "eos_token_id": 2}
BLOCK = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
DECODER = COMMON | ENDS | BLOCK | {"num_hidden_layers": 1, "num_key_value_heads": 2}
GEMMA = DECODER | {"head_dim": 8, "tie_word_embeddings": False}
CAUSAL = {
    "Llama": DECODER | {"tie_word_embeddings": True, "num_hidden_layers": 2},
    "GPT2": COMMON | {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 40},
    "Qwen2": DECODER,
    "Gemma": GEMMA,
    "Gemma2": GEMMA | {"sliding_window": 4, "num_hidden_layers": 2},
    "Phi": DECODER,
}
HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
WHISPER = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in HALF.items()}
WHISPER |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.3}
WHISPER |= {"suppress_tokens": None, "begin_suppress_tokens": None}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}


def make(name, settings, kind="AutoModelForCausalLM", attention="eager"):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**settings)
    return getattr(transformers, kind).from_config(config, attn_implementation=attention).eval()


def assert_generates_alike(net, target="reference", **encoder_inputs):
    model = relayq.build(*relayq.frontend.from_transformers(net), target=target)
    ids = "decoder_input_ids" if encoder_inputs else "input_ids"
    feed = {ids: torch.tensor([PROMPT]), **encoder_inputs}
    with torch.no_grad():
        assert sqnr_db(net(**feed).logits.numpy(), model(**feed)) > 90
    # Whisper's own method adds tokens for its tasks, which a random model lacks.
    expected = transformers.GenerationMixin.generate(net, **feed, max_new_tokens=12)
    tokens = list(relayq.generate(model, PROMPT, max_new_tokens=12, encoder_inputs=encoder_inputs))
    assert [*PROMPT, *tokens] == expected[0].tolist()
    assert len(set(tokens)) > 2
    return model


def test_a_causal_model_has_its_cache_as_state():
    net = make("Llama", CAUSAL["Llama"])
    net.generation_config.update(repetition_penalty=1.3, suppress_tokens=[2, 20])
    model = assert_generates_alike(net, "cpu")
    assert repr(model.stream()) == (
        "<relayq.Stream (input_ids: int64[batch, tokens]) -> logits: float32[batch, tokens, 64]>"
    )
    ids, stream = np.random.default_rng(0).integers(64, size=(3, 9)), model.stream()
    in_parts = np.concatenate([stream(part) for part in np.split(ids, [1, 2, 7], 1)], 1)
    with torch.no_grad():
        assert sqnr_db(net(torch.tensor(ids)).logits.numpy(), in_parts) > 90
    kernels = {step.kernel for step in stream.profile({"input_ids": ids}, 1).steps}
    assert {"rms_norm float32", "attention float32"} <= kernels
    assert "interpreter" not in kernels


@pytest.mark.slow
@pytest.mark.parametrize("name", list(CAUSAL)[1:])
def test_other_causal_models(name):
    net = make(name, CAUSAL[name], attention="eager" if "2" in name else "sdpa")
    model = assert_generates_alike(net)
    assert max(model._recipe[0].attrs[LANGUAGE][2], default=0) < 64  # GPT-2's own is 50,256


@pytest.mark.slow
def test_t5():
    settings = T5 | {"vocab_size": 64, "decoder_start_token_id": 1, "eos_token_id": 2}
    net = make("T5", settings | {"initializer_factor": 3.0}, kind := "AutoModelForSeq2SeqLM")
    assert_generates_alike(net, "cpu", input_ids=torch.arange(3, 43)[None])
    qmod = relayq.quantize(*relayq.frontend.from_transformers(make("T5", settings, kind)))
    assert relayq.accuracy(qmod)["logits"] > 25  # on text that it wrote


@pytest.mark.slow
def test_whisper():
    settings = WHISPER | ENDS | {"vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
    net = make("Whisper", settings, "AutoModelForSpeechSeq2Seq")
    assert_generates_alike(net, input_features=torch.randn(1, 8, 20))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bert", "ViT", "Wav2Vec2"])
def test_an_encoder(name):
    ids, mask = torch.arange(27).reshape(3, 9), torch.arange(27).reshape(3, 9) % 9 < 7
    settings, feed = {
        "Bert": (COMMON, {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids % 2}),
        "ViT": ({"image_size": 32}, {"pixel_values": torch.randn(3, 3, 32, 32)}),
        "Wav2Vec2": ({"conv_dim": [8] * 7}, {"input_values": torch.randn(1, 2345)}),
    }[name]
    net = make(name, settings | BLOCK | {"num_hidden_layers": 1}, "AutoModel", "sdpa")
    model = relayq.build(*relayq.frontend.from_transformers(net), target="reference")
    with torch.no_grad():
        expected = net(**feed).last_hidden_state.numpy()
    assert sqnr_db(expected, model.run(feed)["last_hidden_state"]) > 90


@pytest.mark.slow
def test_a_folder_gives_its_tokenizer_and_its_names(tmp_path):
    save_tiny_llama(tmp_path)
    mod, params = relayq.frontend.from_transformers(tmp_path)
    assert "model.layers.0.mlp.up_proj.weight" in params
    assert "model.layers.0.mlp.up_proj" in [row.name for row in relayq.layers(mod)]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Olé?"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert relayq.Tokenizer(mod).chat(messages) == expected


def edited(folder, **changes):
    save_tiny_llama(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_no_code_from_the_files_runs(tmp_path):
    edited(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(relayq.Error, match="needs code of its own"):
        relayq.frontend.from_transformers(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, "lack 9 of its weights"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
        ({"model_type": "unheard-of"}, "cannot load the model"),
    ],
)
def test_files_that_do_not_make_the_model_are_refused(tmp_path, changes, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.frontend.from_transformers(edited(tmp_path, **changes))


def test_other_things_are_refused():
    with pytest.raises(relayq.Error, match="hub name, a folder or a model, not Linear"):
        relayq.frontend.from_transformers(torch.nn.Linear(1, 1))
    with pytest.raises(relayq.Error, match="is a file"):
        relayq.frontend.from_transformers(__file__)
    mamba = make("Mamba", {"vocab_size": 64, "hidden_size": 8, "num_hidden_layers": 1})
    with pytest.raises(relayq.Error, match="other than attention's keys"):
        relayq.frontend.from_transformers(mamba)


def test_from_pytorch_does_not_freeze_a_cache():
    net, ids = make("Llama", DECODER), torch.tensor([PROMPT])
    with torch.no_grad():
        cache = net(ids).cache
    keys = cache.layers[0].keys
    with pytest.raises(relayq.Error, match=r"'cache' is a key-value cache.*from_transformers"):
        relayq.frontend.from_pytorch(net, {"input_ids": ids, "cache": cache})
    assert cache.layers[0].keys is keys
