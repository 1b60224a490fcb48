"""Print the time for one chunk of Silero VAD, as it is published, with its state carried on."""

import argparse
import warnings
from pathlib import Path

import numpy as np

import relayq
from benchmarks import arguments, measure, peers, table, workloads, zoo
from benchmarks.workloads import Feed

_STATE = {"stateN": "state"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("--data", type=Path, default=zoo.SHARED, metavar="FOLDER")
    parser.add_argument("--rounds", type=arguments.at_least(1), default=measure.ROUNDS, metavar="N")
    args = parser.parse_args()
    source = zoo.require(args.data / "models/onnx/silero_vad.onnx")
    speech = workloads.load("silero_vad_16k_sequence", args.data).calibration
    frames = np.concatenate([feed["input"] for feed in speech])
    chunks = [{"input": frame[None], "sr": np.array(16000)} for frame in frames]

    mod, params = relayq.frontend.from_onnx(source)
    with warnings.catch_warnings(action="ignore", category=relayq.PerformanceWarning):
        qmod = relayq.quantize(mod, params, chunks, state=_STATE)
    session = peers.onnxruntime_session(source, threads=1)
    state = {"state": np.zeros((2, 1, 128), np.float32)}

    def peer(chunk: Feed) -> None:
        _, state["state"] = session.run(None, chunk | state)

    runners = {
        "ONNX Runtime float": peer,
        "relayq float": relayq.build(mod, params, threads=1, state=_STATE).stream().run,
        "relayq int8": relayq.build(qmod, threads=1).stream().run,
    }
    print(table.header(["One thread"], ["Chunk, ms"]))
    for name, ms in measure.latencies_ms(runners, chunks[-1], args.rounds).items():
        print(table.line([name, table.milliseconds(ms)]))


if __name__ == "__main__":
    main()
