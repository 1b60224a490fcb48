"""Answer a prompt with a language model or, given none, chat.

examples:
  relayq generate smol.rq "Why is the sky blue?"
  relayq generate smol.rq --system "You are terse." --temperature 0.7
  relayq generate gpt2.rq "Once upon a time" --max-new-tokens 40

A prompt goes through the chat template, if there is one, or to the encoder. A
chat model remembers the conversation. Control characters are spelled out.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from typing import Any

import relayq
from relayq.cli import models, values
from relayq.cli.output import Result, tell
from relayq.errors import Error
from relayq.ir.language import encoder_inputs, language_of, takes_only_text
from relayq.language.generation import Session
from relayq.language.sampling import Sampler
from relayq.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [PROMPT] [options]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .rq file, or a hub name or a folder to run in float")
    # With nargs="?", Python 3.11 would refuse a prompt that follows an option.
    add("prompt", metavar="PROMPT", help="without it, each line of input is one").required = False
    add("--system", metavar="TEXT", help="the system message of a chat model")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    count: dict[str, Any] = {"type": values.positive, "metavar": "N"}
    add("--max-new-tokens", **count, default=512, help="in each answer (default: 512)")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, the likeliest token")
    add("--top-k", **count, help="sample among the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=int, metavar="N", help="repeat a sampled answer")
    models.add_build_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    conversation = _Conversation(args)
    if args.prompt is not None:
        return Result(None, conversation.answer(args.prompt))
    answers = []
    for line in _lines():
        try:
            answers.append(conversation.answer(line))
        except Error as problem:
            if not sys.stdin.isatty():
                raise
            tell(f"error: {problem}")  # the conversation so far is kept
    return Result(None, {"answers": answers})


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise Error(f"the input is not text in {sys.stdin.encoding}") from None
        if not line:
            return
        if text := line.removeprefix("\ufeff").strip():
            yield text


class _Conversation:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._sampler = Sampler(args.temperature, args.top_k, args.top_p, args.seed)
        mod = models.read(args.model)
        language = language_of(mod)
        self._sources = encoder_inputs(mod, language) if language else []
        if self._sources and not takes_only_text(mod):
            raise Error(
                f"the model's encoder takes {self._sources[0]!r}, which is not text; pass that to "
                "relayq.generate, in Python"
            )
        self._model = models.build(mod, args)
        self._session = None if self._sources else Session(self._model)
        self._tokenizer = relayq.Tokenizer(mod)
        self._is_chat = self._tokenizer.has_chat_template and not (args.raw or self._sources)
        if args.system is not None and not self._is_chat:
            raise Error("--system is for a model's chat template, which is not in use")
        self._messages = [{"role": "system", "content": args.system}] * (args.system is not None)

    def answer(self, text: str) -> dict[str, Any]:
        """It is printed as it comes."""
        args, tokenizer = self._args, self._tokenizer
        messages = [*self._messages, {"role": "user", "content": text}]
        prompt = tokenizer.chat(messages) if self._is_chat else tokenizer.encode(text)
        session = self._session or Session(self._model, {self._sources[0]: [prompt]})
        given = [] if self._sources else prompt
        tokens: list[int] = []

        def noted() -> Iterator[int]:
            for token in session.generate(given, args.max_new_tokens, self._sampler):
                tokens.append(token)
                yield token

        reply = ""
        for piece in tokenizer.stream(noted(), after=() if self._is_chat else given):
            reply += piece
            self._show(piece)
        self._show("\n")
        self._messages = [*messages, {"role": "assistant", "content": reply}]
        if not (is_finished := tokens[-1] in session.language.end):
            is_full = len(tokens) < args.max_new_tokens
            limit = "the model's context length" if is_full else "--max-new-tokens"
            tell(f"note: the answer was cut off at {limit}")
        return {"text": reply, "tokens": tokens, "finished": is_finished}

    def _show(self, text: str) -> None:
        if not self._args.json:
            print(re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text), end="", flush=True)
