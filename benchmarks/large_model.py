"""Print the peak memory of quantizing a random Llama of a billion weights, and of generating."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import arguments, table
from benchmarks.machine import this_machine

_GENERATE = """import relayq, sys
list(relayq.generate(relayq.build(relayq.load(sys.argv[1])), [1], max_new_tokens=32, stop=()))"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.large_model", description=__doc__)
    add, positive = parser.add_argument, arguments.at_least(1)
    add("--layers", type=positive, default=16, metavar="N", help="default: 16")
    add("--heads", type=positive, default=32, metavar="N", help="each 64 wide; default: 32")
    add("--nbit-weight", choices=["4", "8"], default="8")
    return parser.parse_args()


def save_random(folder: str, layers: int, heads: int) -> int:
    """Gives the number of weights. Uneven gains have every layer smoothed, as trained ones do."""
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1000 * heads,
        hidden_size=64 * heads,
        intermediate_size=256 * heads,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data.log_normal_(-2, 1)
    model.save_pretrained(folder)
    return int(model.num_parameters())


def measured(*command: str) -> tuple[float, float]:
    """Seconds, and peak bytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, 1024 * usage.ru_maxrss


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # a child starts with its parent's peak
            floats = 4 * pool.submit(save_random, folder, args.layers, args.heads).result()
        path = Path(folder, "model.rq")
        options = ("-o", str(path), "--nbit-weight", args.nbit_weight)
        steps = {"quantize": (*measured("-m", "relayq", "quantize", folder, *options), floats)}
        for name in "generate, compiling", "generate again":
            steps[name] = (*measured("-c", _GENERATE, str(path)), path.stat().st_size)
    print(this_machine(["relayq", "numba", "torch"]), end="\n\n")
    print(table.header(["Step"], ["Seconds", "Peak, MB", "Weights read, MB"]))
    for name, (seconds, peak, size) in steps.items():
        print(table.line([name, *(f"{x:,.0f}" for x in (seconds, peak / 1e6, size / 1e6))]))


if __name__ == "__main__":
    main()
