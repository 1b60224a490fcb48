"""From a folder of the hub's kind to text."""

import io
from pathlib import Path

import pytest

import relayq
from relayq.cli import models
from relayq.data.processor_config import config_beside
from relayq.host import file_kinds
from support.language import WORDS, byte_tokenizer, save_tiny_llama, tiny, with_tokenizer
from support.project import run_python

GENERATE = "generate --target reference --max-new-tokens 6"


def save(path="tiny.rq", letters="abcdefgh\n\t\x1b", **settings):
    """A model that says only these letters."""
    allowed = byte_tokenizer().encode(letters).ids
    mod = with_tokenizer(tiny(suppressed=sorted({*range(WORDS)} - {*allowed}), **settings))
    relayq.save(mod, path)
    return relayq.build(mod, target="reference"), relayq.Tokenizer(mod)


def answer(model, ids):
    return list(relayq.generate(model, ids, max_new_tokens=6))


def test_a_prompt_goes_through_the_chat_template(cli):
    model, tokenizer = save(letters="abcdefgh")
    tokens = answer(model, tokenizer.encode("<s>s:Be</s><s>u:Why?</s><s>a:"))
    assert cli(GENERATE, "tiny.rq", "Why?", "--system", "Be") == tokenizer.decode(tokens) + "\n"
    assert "cut off at --max-new-tokens" in cli.err
    facts = cli.json(GENERATE, "tiny.rq", "--raw", "Why?")
    assert facts["tokens"] == answer(model, tokenizer.encode("Why?")) != tokens
    assert (facts["text"], facts["finished"]) == (tokenizer.decode(facts["tokens"]), False)


def test_with_no_prompt_it_is_a_chat(cli, monkeypatch):
    model, tokenizer = save()
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffOne\r\n\nTwo\n"))
    first, second = cli.json(GENERATE, "tiny.rq")["answers"]
    so_far = f"<s>u:One</s><s>a:{first['text']}</s><s>u:Two</s><s>a:"
    assert second["tokens"] == answer(model, tokenizer.encode(so_far))


def test_an_answer_cannot_steer_the_terminal(cli):
    save(letters="\x1b")
    assert cli(GENERATE, "tiny.rq", "Hi") == "\\x1b" * 6 + "\n"
    save(letters="\n")
    assert cli(GENERATE, "tiny.rq", "Hi") == "\n" * 7


def test_the_context_length_is_named(cli):
    save(context=12)
    cli(GENERATE, "tiny.rq", "ten bytes.", "--raw")
    assert "cut off at the model's context length" in cli.err
    assert "context length is 12" in cli.fails(GENERATE, "tiny.rq", "A prompt that is too long")


def test_other_models_are_refused(cli, digits):
    assert "cannot generate" in cli.fails(GENERATE, "int8.rq", "Hi")
    relayq.save(tiny(has_encoder=True), "ears.rq")
    assert "'sound', which is not text" in cli.fails(GENERATE, "ears.rq", "Hi")


def test_calibration_text_gives_one_file_however_it_was_saved(cli):
    save()
    text = "".join(f"Line {n} has words, and a café.\n" for n in range(12))
    Path("clean.txt").write_text(text, "utf-8")
    Path("notepad.TXT").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    Path("short.txt").write_text("Hi")
    assert "logits: an estimated KL divergence" in cli("quantize tiny.rq --data clean.txt -o a.rq")
    cli("quantize tiny.rq --data notepad.TXT -o b.rq")
    assert Path("a.rq").read_bytes() == Path("b.rq").read_bytes()
    assert "only 2 tokens" in cli.fails("quantize tiny.rq --data short.txt -o c.rq")


@pytest.mark.parametrize(
    ("name", "is_hub_name"),
    [
        ("Qwen/Qwen2.5-0.5B", True),
        ("here/absent", False),
        ("absent/model.ONNX", False),
        ("absent", False),
        ("../absent", False),
        ("a/b/c", False),
        ("here", False),
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(cli, name, is_hub_name):
    Path("here").mkdir()
    assert (models._kind_to_read(name) is file_kinds.TRANSFORMERS) == is_hub_name


def test_a_folder_holds_its_own_preprocessor(cli):
    Path("vit").mkdir()
    Path("preprocessor_config.json").touch()
    assert config_beside("vit") is None
    (own := Path("vit/preprocessor_config.json")).touch()
    assert config_beside("vit").samefile(own)


@pytest.mark.slow
def test_a_folder_becomes_a_file_that_needs_no_pytorch(cli):
    save_tiny_llama("llama")
    assert "KL divergence" in cli("quantize llama -o llama.rq")
    blocked = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"
    program = f"{blocked}; from relayq.cli import main; sys.exit(main(sys.argv[1:]))"
    words = ["generate", str(Path("llama.rq").resolve()), "Hi", "--max-new-tokens=6", "--json"]
    assert run_python("-c", program, *words) == cli(*words)
