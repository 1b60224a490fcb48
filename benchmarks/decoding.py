"""A decoder's time for each token, with its cache in a stream and passed by hand."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

import relayq
from benchmarks import table
from benchmarks.contenders import kept_quantized
from benchmarks.workloads import Array

LENGTHS = (128, 1024)
_TOKENS, _PROMPT_CHUNK = 8, 128


def quantized(source: Path, reuse: bool) -> relayq.IRModule:
    """With no data, so every layer is int8 with scales found at run time."""

    def make() -> relayq.IRModule:
        mod, params = relayq.frontend.from_onnx(source)
        return relayq.quantize(mod, params, state=_pairs(mod.main.output_names))

    return kept_quantized(source, [], make, reuse)


def header() -> str:
    figures = ["Token, ms", "Attention, ms", "The rest, ms"]
    return table.header(["Threads", "Tokens in the cache", "State"], figures)


def rows(
    qmod: relayq.IRModule, threads: int, rounds: int, lengths: Sequence[int] = LENGTHS
) -> Iterator[str]:
    """Each round starts from the same cache, and its first token is not timed."""
    model = relayq.build(qmod, threads=threads)
    ids = np.random.default_rng(0).integers(1000, 2000, (1, max(lengths)))
    filled, token, done = model.stream(), {"input_ids": ids[:, :1].copy()}, 0
    for length in sorted(lengths):
        for start in range(done, length, _PROMPT_CHUNK):
            filled(ids[:, start : min(start + _PROMPT_CHUNK, length)])
        done = length
        times: dict[str, list[float]] = {"stream": [], "by hand": []}
        for _ in range(rounds):
            times["stream"] += _timed(filled.copy().run, token)
            times["by hand"] += _timed(_by_hand(model, filled.state), token)
        timings = filled.profile(token, rounds), model.profile(token | filled.state, rounds)
        for (way, seen), timing in zip(times.items(), timings, strict=True):
            whole = statistics.median(seen)
            attention = sum(x.seconds for x in timing.steps if x.kernel.startswith("attention"))
            figures = (table.milliseconds(1e3 * x) for x in (whole, attention, whole - attention))
            yield table.line([str(threads), f"{length:,}", way, *figures])


def _pairs(outputs: Sequence[str]) -> dict[str, str]:
    return {name: name.replace("present", "past") for name in outputs if "present" in name}


def _by_hand(model: relayq.Model, state: dict[str, Array]) -> Callable[[Mapping[str, Array]], None]:
    pairs = _pairs([info.name for info in model.outputs])

    def step(feed: Mapping[str, Array]) -> None:
        outputs = model.run({**feed, **state})
        state.update({input: outputs[output] for output, input in pairs.items()})

    return step


def _timed(step: Callable[[Mapping[str, Array]], object], feed: Mapping[str, Array]) -> list[float]:
    stamps = []
    for _ in range(1 + _TOKENS):
        step(feed)
        stamps.append(time.perf_counter())
    return list(np.diff(stamps))
