"""Print a language model's size, KL divergence and speed beside llama.cpp's."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import relayq
from benchmarks import arguments, table, zoo
from benchmarks.contenders import kept_quantized
from benchmarks.machine import this_machine
from benchmarks.measure import PAUSE_SECONDS, Result, ratio
from benchmarks.scores import kl_divergence
from benchmarks.workloads import Array

PEERS = {8: "Q8_0", 4: "Q4_0"}
_PASSAGES, _PASSAGE_TOKENS = 8, 256
_SHORT, _LONG, _NEW_TOKENS = 128, 1024, 32
_FIGURES = (f"Prompt of {_SHORT}", f"Token at {_SHORT}", f"Token at {_LONG:,}")

Generate = Callable[[list[int], int], Iterator[int]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    add, positive = parser.add_argument, arguments.at_least(1)
    add("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama on the hub")
    add("--text", type=Path, default=zoo.SHARED / "data/wikitext-2/dev.txt", metavar="FILE")
    add("--bits", type=int, nargs="+", choices=PEERS, default=[8, 4], help="default: 8 4")
    add("--threads", type=positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--rounds", type=positive, default=5, metavar="N", help="default: 5")
    add("--reuse", action="store_true", help="keep relayq's quantized file if its code changes")
    return parser.parse_args()


def times_ms(generate: Generate, ids: list[int]) -> list[float]:
    """Each of `_FIGURES`."""
    found = []
    for length in _SHORT, _LONG:
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        stamps = [time.perf_counter() for _ in generate(ids[:length], _NEW_TOKENS + 1)]
        found += [stamps[0] - start, (stamps[-1] - stamps[0]) / _NEW_TOKENS]
    return [1e3 * seconds for seconds in (found[0], found[1], found[3])]


def reading_ms(nbytes: int, threads: int) -> float:
    """The least time in which so many threads read so many bytes from memory."""
    parts, times = np.array_split(np.ones(nbytes // 8, np.int64), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def speed_rows(
    runtimes: Mapping[str, Generate], ids: list[int], threads: int, rounds: int, floor_ms: float
) -> Iterator[str]:
    """The first runtime is ours."""
    for generate in runtimes.values():
        list(generate(ids[:_SHORT], 2))
    seen = np.array([[times_ms(each, ids) for each in runtimes.values()] for _ in range(rounds)])
    results = [
        [Result({threads: list(x)}) for x in by_figure] for by_figure in seen.transpose(1, 2, 0)
    ]
    for name, own in zip(runtimes, results, strict=True):
        cells, is_ours = [str(threads), name], own is results[0]
        for result, ours in zip(own, results[0], strict=True):
            cells.append(table.milliseconds(result.latency_ms[threads]))
            cells.append("" if is_ours else str(ratio(result, ours, threads)))
        share = 100 * floor_ms / own[1].latency_ms[threads] if is_ours else None
        yield table.line([*cells, table.number(share, 0)])


def _ours(bits: int) -> str:
    return f"relayq, {bits} bits"


def _generate(model: relayq.Model, ids: list[int], count: int) -> Iterator[int]:
    return relayq.generate(model, ids, max_new_tokens=count, stop=())


def _float_logits(net: Any, passages: list[list[int]]) -> list[Array]:
    import torch  # noqa: PLC0415

    with torch.no_grad():
        return [net(torch.tensor([ids])).logits[0].numpy() for ids in passages]


def main() -> None:
    args = parse_arguments()
    import transformers  # noqa: PLC0415

    from benchmarks import llama  # noqa: PLC0415

    net = transformers.AutoModelForCausalLM.from_pretrained(args.name, dtype="float32")
    source = zoo.folder() / f"{Path(args.name).name}.name"  # what the kept files are keyed by
    source.write_text(args.name, "utf-8")
    imported = functools.cache(lambda: relayq.frontend.from_transformers(args.name))
    files, modules = {}, {}
    for bits in args.bits:
        source = zoo.folder() / f"{Path(args.name).name}-{bits}.name"  # which keys the kept files
        source.write_text(args.name, "utf-8")
        make = functools.partial(lambda n: relayq.quantize(*imported(), nbit_weight=n), bits)
        modules[_ours(bits)] = kept_quantized(source, [], make, args.reuse)
        relayq.save(modules[_ours(bits)], files.setdefault(_ours(bits), source.with_suffix(".rq")))
        write = functools.partial(llama.write_quantized, net, PEERS[bits])
        files[PEERS[bits]] = zoo.kept(source, [], PEERS[bits], b"", "model.gguf", write)

    tokenizer = relayq.Tokenizer(modules[_ours(args.bits[0])])
    ids = tokenizer.encode(" ".join(args.text.read_text("utf-8").split()))
    starts = np.linspace(0, len(ids) - _PASSAGE_TOKENS, _PASSAGES, dtype=int)
    passages = [ids[start : start + _PASSAGE_TOKENS] for start in starts]
    expected = _float_logits(net, passages)
    print(this_machine(["relayq", "numba", "llama-cpp-python"]), end="\n\n")
    print(table.header(["File"], ["MB", "KL to float"]))
    for name, path in files.items():
        if name in modules:
            model = relayq.build(modules[name])
            actual = (model([passage])[0] for passage in passages)
        else:
            actual = map(llama.LlamaCpp(path, 2).logits, passages)
        divergence = np.mean(list(map(kl_divergence, expected, actual)))
        print(table.line([name, f"{path.stat().st_size / 1e6:.1f}", f"{divergence:.4f}"]))

    heads = [head for figure in _FIGURES for head in (f"{figure}, ms", "Ratio")]
    print("\n" + table.header(["Threads", "Runtime"], [*heads, "Bandwidth, %"]))
    for threads, bits in itertools.product(args.threads, args.bits):
        ours, peer = _ours(bits), PEERS[bits]
        runtimes: dict[str, Generate] = {
            ours: functools.partial(_generate, relayq.build(modules[ours], threads=threads)),
            peer: llama.LlamaCpp(files[peer], threads).generate,
        }
        floor_ms = reading_ms(files[ours].stat().st_size, threads)
        print(*speed_rows(runtimes, ids, threads, args.rounds, floor_ms), sep="\n", flush=True)


if __name__ == "__main__":
    main()
