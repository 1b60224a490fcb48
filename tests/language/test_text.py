"""The tokenizer and the chat template that a module holds."""

import sys

import numpy as np
import pytest

import relayq
from relayq.ir.language import LANGUAGE, VOCABULARY
from relayq.language import text
from support.language import END, START, byte_tokenizer, tiny, with_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]


def test_text_comes_back_from_a_file(tmp_path):
    relayq.save(with_tokenizer(tiny()), tmp_path / "tiny.rq")
    tokenizer = relayq.Tokenizer(relayq.build(relayq.load(tmp_path / "tiny.rq")))
    ids = tokenizer.encode("né 猫")
    assert ids == byte_tokenizer().encode("né 猫").ids
    assert tokenizer.decode([START, *ids, END]) == "né 猫"
    assert list(tokenizer.stream([*ids, END])) == ["n", "é", " ", "猫"]
    assert list(tokenizer.stream(ids[3:], after=ids[:3])) == [" ", "猫"]


def test_a_prompt_is_neither_cut_nor_padded():
    inner = byte_tokenizer()
    inner.enable_truncation(4)
    inner.enable_padding(length=4)
    tokenizer = relayq.Tokenizer(with_tokenizer(tiny(), tokenizer=inner))
    assert [len(tokenizer.encode(x)) for x in ("a", "abcdefg")] == [1, 7]


def test_a_chat_follows_the_template():
    tokenizer = relayq.Tokenizer(with_tokenizer(tiny()))
    assert tokenizer.chat(HELLO) == tokenizer.encode("<s>u:Hi</s><s>a:")
    assert tokenizer.chat(HELLO, add_generation_prompt=False) == tokenizer.encode("<s>u:Hi</s>")
    braces = [{"role": "user", "content": "{{ 1 + 1 }}"}]
    assert tokenizer.decode(tokenizer.chat(braces)) == "u:{{ 1 + 1 }}a:"
    with pytest.raises(relayq.Error, match="no such role"):
        tokenizer.chat([{"role": "cat"}])
    with pytest.raises(relayq.Error, match="messages must be"):
        tokenizer.chat("Hi")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'README.md' %}", "no loader"),
        ("{% if %}", "template fails"),
        (None, "no chat template"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.Tokenizer(with_tokenizer(tiny(), template)).chat(HELLO)


def test_what_is_not_text_is_an_error():
    tokenizer = relayq.Tokenizer(with_tokenizer(tiny()))
    for wrong in b"bytes", "\udc80":
        with pytest.raises(relayq.Error, match="Unicode text"):
            tokenizer.encode(wrong)
    with pytest.raises(relayq.Error, match="token ids"):
        tokenizer.decode([-1])


def test_a_tokenizer_that_cannot_be_had_is_an_error(monkeypatch):
    mod = with_tokenizer(tiny())
    with pytest.raises(relayq.Error, match="holds no tokenizer"):
        relayq.Tokenizer(tiny())
    with pytest.raises(relayq.Error, match="damaged"):
        relayq.Tokenizer(mod.with_attrs(**{VOCABULARY: (np.zeros(9, np.uint8), None, ())}))
    monkeypatch.setattr(text, "MAX_TOKENIZER_BYTES", 100)
    with pytest.raises(relayq.Error, match="over 100 bytes"):
        relayq.Tokenizer(mod)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(relayq.Error, match=r"relayq\[text\]"):
        relayq.Tokenizer(mod)


@pytest.mark.parametrize("key", [LANGUAGE, VOCABULARY])
def test_a_file_holds_only_sound_records(key, tmp_path):
    with pytest.raises(relayq.Error, match=f"attribute '{key}' cannot be"):
        relayq.save(tiny().with_attrs(**{key: ("ids", "long")}), tmp_path / "tiny.rq")
