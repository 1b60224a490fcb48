"""The ways to run one model that the benchmark compares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import relayq
from benchmarks import peers, zoo
from benchmarks.workloads import Feed, Runner

RELAYQ_INT8 = "relayq int8"
RELAYQ_FLOAT = "relayq float"
ONNXRUNTIME_FLOAT = "ONNX Runtime float"
OPENVINO_FLOAT = "OpenVINO float"
LIMIT = "int8 limit"


class Start(Protocol):
    """Gets a runtime ready for feeds shaped like the example, or for any. It may quantize."""

    def __call__(self, threads: int, example: Feed | None, /) -> Runner: ...


@dataclass
class Contenders:
    """One model and its calibration data."""

    source: Path
    calibration: Sequence[Feed]
    target: str = "cpu"

    @cached_property
    def imported(self) -> tuple[relayq.IRModule, dict[str, Any]]:
        return relayq.frontend.from_onnx(self.source)

    @cached_property
    def quantized(self) -> relayq.IRModule:
        return relayq.quantize(*self.imported, self.calibration)

    def build(self, threads: int, *model: Any) -> relayq.Model:
        return relayq.build(*model, target=self.target, threads=threads)

    def by_name(self) -> dict[str, Start]:
        """In the order of the table's rows."""
        source, calibration = self.source, self.calibration
        found: dict[str, Start] = {
            RELAYQ_INT8: lambda threads, _: runner(self.build(threads, self.quantized)),
            RELAYQ_FLOAT: lambda threads, _: runner(self.build(threads, *self.imported)),
            ONNXRUNTIME_FLOAT: lambda threads, _: peers.onnxruntime_runner(source, threads),
        }
        found["ONNX Runtime int8"] = lambda threads, _: peers.onnxruntime_runner(
            peers.onnxruntime_static(source, calibration), threads
        )
        if source.stem in zoo.SMALL:  # on some of these, only its default form works
            found["ONNX Runtime int8, per tensor"] = lambda threads, _: peers.onnxruntime_runner(
                peers.onnxruntime_static(source, calibration, per_channel=False), threads
            )
        if source.stem in zoo.TRANSFORMERS:
            found["ONNX Runtime int8, dynamic"] = lambda threads, _: peers.onnxruntime_runner(
                peers.onnxruntime_dynamic(source), threads
            )
        found[OPENVINO_FLOAT] = lambda threads, example: peers.openvino_runner(
            source, threads, example, "f32"
        )
        found["OpenVINO int8"] = self._openvino("f32")
        if self.target == "cpu" and peers.openvino_has_bfloat16():
            found["OpenVINO int8, bfloat16"] = self._openvino("bf16")
        return found

    def _openvino(self, float_type: str) -> Start:
        return lambda threads, example: peers.openvino_runner(
            peers.openvino_static(self.source, self.calibration), threads, example, float_type
        )


@dataclass
class KeptContenders(Contenders):
    """Keeps relayq's quantized model beside the peers'."""

    reuse: bool = False

    @cached_property
    def quantized(self) -> relayq.IRModule:
        def make() -> relayq.IRModule:
            return relayq.quantize(*self.imported, self.calibration)

        return kept_quantized(self.source, self.calibration, make, self.reuse)


def kept_quantized(
    source: Path,
    calibration: Sequence[Feed],
    make: Callable[[], relayq.IRModule],
    reuse: bool,
    label: str = "relayq",
) -> relayq.IRModule:
    """Made again when relayq's code changes or, with `reuse`, only when its version does."""

    def write(target: Path) -> None:
        relayq.save(make(), target)

    folders = (zoo.REPOSITORY / name for name in ("relayq", "passes", "kernels"))
    code = (file.read_bytes() for f in folders for file in sorted(f.rglob("*.py")))
    version = relayq.__version__.encode() if reuse else b"".join(code)
    return relayq.load(zoo.kept(source, calibration, label, version, "model.rq", write))


def runner(model: Any) -> Runner:
    """A built relayq model, called as the peers are."""
    return lambda feed: list(model.run(feed).values())
