"""Files quantized with target="onnx", beside ONNX Runtime's own, in its default session."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import relayq
from benchmarks import arguments, measure, peers, scores, table, workloads, zoo
from benchmarks.contenders import kept_quantized
from benchmarks.workloads import Feed

_HEADS = (
    "Speed over its safe file",
    "Speed over float",
    "Warns",
    "SQNR, dB",
    "In OpenVINO",
    "Its default file",
    "Its safe file",
)


def _its_own(source: Path, calibration: Sequence[Feed], safe: bool) -> Path:
    """Dynamic for transformers, as its manual advises. `safe` keeps sums from saturating."""
    if source.stem in zoo.TRANSFORMERS:
        return peers.onnxruntime_dynamic(source, per_channel=safe, reduce_range=safe)
    return peers.onnxruntime_static(source, calibration, per_channel=safe, reduce_range=safe)


def _row(name: str, data: Path, folder: Path, rounds: int, reuse: bool) -> list[str]:
    source, workload = zoo.model_path(name, data), workloads.load(name, data, samples=32)
    calibration, ours = workload.calibration, folder / f"{name}.onnx"

    def quantized() -> relayq.IRModule:
        return relayq.quantize(*relayq.frontend.from_onnx(source), calibration, target="onnx")

    qmod = kept_quantized(source, calibration, quantized, reuse, "relayq-onnx")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", relayq.PerformanceWarning)
        relayq.export.to_onnx(qmod, ours)
    warns = any(each.category is relayq.PerformanceWarning for each in caught)

    files = {"ours": ours, "float": source, "safe": _its_own(source, calibration, safe=True)}
    runners = {key: peers.onnxruntime_runner(path, 1) for key, path in files.items()}
    feed = workloads.timed_feed(name, calibration, 1)
    times = {k: measure.Result({1: x}) for k, x in measure.rounds_ms(runners, feed, rounds).items()}
    scored = (
        runners["ours"],
        peers.openvino_runner(ours, 1, feed, "f32"),
        peers.onnxruntime_runner(_its_own(source, calibration, safe=False), 1),
        runners["safe"],
    )
    floats = workload.outputs(runners["float"])
    return [
        name,
        *(str(measure.ratio(times[key], times["ours"], 1)) for key in ("safe", "float")),
        "yes" if warns else "no",
        *(table.number(scores.worst_sqnr_db(floats, workload.outputs(x)), 1) for x in scored),
    ]


def main() -> None:
    models = zoo.REFERENCE + zoo.MOBILE
    parser = arguments.parser("benchmarks.onnx_export", __doc__, models, known=models)
    parser.add_argument("--rounds", type=arguments.at_least(1), default=measure.ROUNDS)
    parser.add_argument("--reuse", action="store_true", help="keep modules that older code made")
    args = parser.parse_args()
    print(table.header(["Model"], _HEADS))
    with TemporaryDirectory() as folder:
        for name in args.names:
            row = _row(name, args.data, Path(folder), args.rounds, args.reuse)
            print(table.line(row), flush=True)


if __name__ == "__main__":
    main()
