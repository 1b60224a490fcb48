"""Latency on an NVIDIA GPU, beside PyTorch on cuDNN and TensorRT where they are installed.

    python -m benchmarks.gpu [MODEL ...] [--profile]

With PyTorch, every runtime starts from inputs that are already on the GPU. Each ends with its
outputs on the host. Without a GPU this says so and measures nothing.
"""

import argparse
import functools
import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import relayq
from benchmarks import measure, scores, workloads, zoo
from benchmarks.contenders import Contenders, runner
from benchmarks.workloads import Feed, Runner
from relayq.backend.cuda import find_gpu
from relayq.backend.cuda.driver import Driver

BATCHES = (1, 32)


def has_pytorch_on_gpu() -> bool:
    return find_spec("torch") is not None and importlib.import_module("torch").cuda.is_available()


def time_batch(contenders: Contenders, name: str, feed: Feed) -> dict[str, str]:
    """Milliseconds for each runtime, or why it has none."""
    ours = runner(relayq.build(contenders.quantized, target="cuda"))
    starts: dict[str, Callable[[], Runner]] = {}
    inputs: Any = feed
    if has_pytorch_on_gpu():
        peers = importlib.import_module("benchmarks.gpu_peers")
        inputs = peers.on_gpu(feed)
        for dtype in ("float16", "float32"):
            starts[f"PyTorch {dtype}"] = functools.partial(peers.pytorch, name, dtype, inputs)
        if find_spec("tensorrt"):
            starts["TensorRT int8"] = functools.partial(peers.tensorrt_int8, contenders, inputs)
    runners, failures = {"relayq int8": ours}, {}
    for label, start in starts.items():
        try:
            runners[label] = start()
        except Exception as problem:  # a finding about the peer, not the end of the run
            failures[label] = f"failed: {problem!r:.80}"
    times = measure.latencies_ms(runners, inputs, measure.ROUNDS)
    on_cpu = runner(relayq.build(contenders.quantized))
    likeness = f"{scores.worst_sqnr_db(on_cpu(feed), ours(inputs)):.1f} dB"
    rows = {label: f"{ms:.3f} ms" for label, ms in times.items()}
    return rows | failures | {"relayq int8, SQNR against the CPU": likeness}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default {', '.join(zoo.REFERENCE)}")
    parser.add_argument("--profile", action="store_true", help="also print where the time goes")
    args = parser.parse_args()
    names, profiles = args.models or zoo.REFERENCE, []
    if unknown := sorted(set(names) - set(zoo.REFERENCE)):
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(zoo.REFERENCE)}")
    try:
        gpu = find_gpu()
    except relayq.Error as error:
        print(f"Skipped: {error}")
        return
    if not isinstance(gpu, Driver):
        print("Skipped: the simulator's times mean nothing; unset NUMBA_ENABLE_CUDASIM")
        return
    if not has_pytorch_on_gpu():
        print("PyTorch with CUDA is absent: there are no peers, and times include the upload.")
    print(f"On {gpu.name}\n\n| Model | Batch | Runtime | Result |\n| --- | --- | --- | --- |")
    for name in names:
        calibration = workloads.load_or_random(name, zoo.SHARED, samples=1)[0].calibration
        contenders = Contenders(zoo.model_path(name), calibration)
        for size in BATCHES:
            for row in time_batch(contenders, name, workloads.batched(calibration, size)).items():
                print(f"| {name} | {size} | {' | '.join(row)} |", flush=True)
        if args.profile:
            model = relayq.build(contenders.quantized, target="cuda")
            profile = model.profile(workloads.batched(calibration, BATCHES[-1]))
            profiles.append(f"\n{name}, batch {BATCHES[-1]}:\n\n```\n{profile}\n```")
    print(*profiles, sep="\n")


if __name__ == "__main__":
    main()
