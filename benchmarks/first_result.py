"""The least that a process must do for one result of an int8 model, in each runtime.

`benchmarks.service` starts it as `python -m benchmarks.first_result RUNTIME MODEL FEED THREADS`.
It prints a line at its first result, then its peak resident memory after ten more.
"""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[dict[str, Any]], Any]


def start_relayq(model: str, threads: int) -> Run:
    import relayq

    return relayq.build(relayq.load(model), threads=threads).run


def start_onnxruntime(model: str, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return functools.partial(onnxruntime.InferenceSession(model, options).run, None)


def start_openvino(model: str, threads: int, cache: str = "") -> Run:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "CACHE_DIR": cache}
    return openvino.Core().compile_model(model, "CPU", settings)


def resident_mb(field: str = "VmRSS") -> float:
    """On Linux. `getrusage` would count the peak of the process that started this one."""
    [kilobytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def main(runtime: str, model: str, feed_file: str, threads: str, *more: str) -> None:
    starts = {"relayq": start_relayq, "onnxruntime": start_onnxruntime, "openvino": start_openvino}
    feed = dict(np.load(feed_file))
    run = starts[runtime](model, int(threads), *more)
    run(feed)
    print("first result", flush=True)
    for _ in range(10):
        run(feed)
    print(resident_mb("VmHWM"))


if __name__ == "__main__":
    main(*sys.argv[1:])
