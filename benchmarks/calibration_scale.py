"""Print how calibration grows with the data, and what a model of more than 2 GB takes.

Each row is from a fresh process, and counts the import of the model. The last column is the longest
time for which Python could not handle a signal, which is how long Ctrl-C can have to wait.
"""

import argparse
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper

import relayq
from benchmarks import fresh, table, zoo
from benchmarks.machine import this_machine
from benchmarks.workloads import Array

_SAMPLES = 64
_WIDTH, _TOKENS, _BLOCKS = 1024, 16, 64
_TICK_SECONDS = 0.05


def write_large_model(path: Path) -> int:
    """A transformer's feed-forward blocks, with external data. Gives its size in bytes."""
    rng, data = np.random.default_rng(0), path.with_suffix(".data")
    nodes, tensors, x = [], [], "x"

    def stored(name: str, values: Array) -> str:
        tensor = TensorProto(name=name, dims=values.shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": data.name, "offset": stream.tell(), "length": values.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        stream.write(values.data)
        tensors.append(tensor)
        return name

    def step(kind: str, *inputs: str) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{kind}{len(nodes)}"]))
        return nodes[-1].output[0]

    def weights(inputs: int, outputs: int) -> Array:
        return rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5

    with data.open("wb") as stream:
        for block in range(_BLOCKS):
            # As in trained transformers, a few channels are loud, which smoothing has to mend.
            gain = np.where(rng.random(_WIDTH) < 0.01, 30, 1).astype(np.float32)
            normed = step("LayerNormalization", x, stored(f"gain{block}", gain))
            up = stored(f"up{block}", weights(_WIDTH, 4 * _WIDTH) / gain[:, None])
            down = stored(f"down{block}", weights(4 * _WIDTH, _WIDTH))
            x = step("Add", x, step("MatMul", step("Gelu", step("MatMul", normed, up)), down))
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, _TOKENS, _WIDTH])
        for name in ("x", x)
    )
    graph = helper.make_graph(nodes, "large", [first], [last], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path)
    return data.stat().st_size


def images(count: int) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    return (rng.standard_normal((1, 3, 224, 224), np.float32) for _ in range(count))


def tokens(count: int) -> Iterator[Array]:
    """They lie near a subspace, as real ones do, which gives error feedback work to do."""
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((64, _WIDTH), np.float32)
    return (rng.standard_normal((1, _TOKENS, 64), np.float32) @ basis for _ in range(count))


def cost(source: Path, dataset: Callable[[], Iterator[Array]], mode: str) -> list[float]:
    """Seconds, peak bytes, and the longest wait of a signal."""
    ticks = [time.perf_counter()]
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(time.perf_counter()))
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    relayq.quantize(*relayq.frontend.from_onnx(source), dataset(), calibrate_mode=mode)
    signal.setitimer(signal.ITIMER_REAL, 0)
    ticks.append(time.perf_counter())
    return [ticks[-1] - ticks[0], fresh.peak_bytes(), np.diff(ticks).max()]


def print_row(
    name: str,
    source: Path,
    size: int,
    dataset: Callable[[int], Iterator[Array]],
    count: int,
    mode: str,
) -> None:
    seconds, peak, wait = fresh.call(cost, source, partial(dataset, count), mode)
    figures = [
        f"{size / 1e9:.2f}",
        str(count),
        f"{seconds:.1f}",
        f"{peak / 1e9:.2f}",
        f"{wait:.2f}",
    ]
    print(table.line([name, mode, *figures]), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration_scale", description=__doc__)
    parser.add_argument("--only", choices=("data", "model"), help="leave out the other's rows")
    parser.add_argument("--modes", nargs="+", default=("max", "auto"), metavar="MODE")
    args = parser.parse_args()
    print(this_machine(["relayq", "numpy"]), end="\n\n")
    figures = ["Size, GB", "Samples", "Time, s", "Peak memory, GB", "Longest wait, s"]
    print(table.header(["Model", "Mode"], figures))
    if args.only != "model":
        source = zoo.model_path("resnet18")
        for mode in args.modes:
            for count in (_SAMPLES, 10 * _SAMPLES):
                print_row("resnet18", source, source.stat().st_size, images, count, mode)
    if args.only != "data":
        with TemporaryDirectory() as folder:
            size = write_large_model(source := Path(folder) / "large.onnx")
            for mode in args.modes:
                print_row("generated", source, size, tokens, _SAMPLES // 2, mode)
    return 0


if __name__ == "__main__":
    sys.exit(main())
