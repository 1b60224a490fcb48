"""Quantizing and running a model with ONNX Runtime and with OpenVINO.

Each is imported where it is used, so that a peer which is not installed costs only its own rows.
"""

import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from benchmarks import zoo
from benchmarks.workloads import Feed, Runner

# What oneDNN, inside OpenVINO, calls the instruction sets of relayq's targets.
ONEDNN_NAMES = {
    "cpu:avx2": "AVX2",
    "cpu:avxvnni": "AVX2_VNNI",
    "cpu:avx512vnni": "AVX512_CORE_VNNI",
}


def hold_openvino_to(target: str) -> None:
    """This must come before OpenVINO's first use. ONNX Runtime has no such setting."""
    os.environ["ONEDNN_MAX_CPU_ISA"] = ONEDNN_NAMES[target]


def onnxruntime_static(
    source: Path, calibration: Sequence[Feed], per_channel: bool = True, reduce_range: bool = False
) -> Path:
    """The QDQ form. Transformers do best with only their products in int8."""

    def write(target: Path) -> None:
        from onnxruntime import quantization

        feeds = iter(calibration)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Feed | None:
                return next(feeds, None)

        # Per-channel scales need opset 13, and ONNX Runtime does not convert older models itself.
        onnx.save(onnx.version_converter.convert_version(onnx.load(source), 17), target)
        quantization.quant_pre_process(target, target, skip_symbolic_shape=True)
        products = ["MatMul", "Gemm", "Conv"]
        quantization.quantize_static(
            target,
            target,
            Reader(),
            per_channel=per_channel,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=products if source.stem in zoo.TRANSFORMERS else None,
        )

    file = _file_name("static", per_channel, reduce_range)
    return _cached(source, calibration, "onnxruntime", file, write)


def onnxruntime_dynamic(source: Path, per_channel: bool = True, reduce_range: bool = False) -> Path:
    def write(target: Path) -> None:
        from onnxruntime import quantization

        quantization.quantize_dynamic(
            onnx.load(source),
            target,
            per_channel=per_channel,
            reduce_range=reduce_range,
            op_types_to_quantize=["MatMul", "Gemm"],
        )

    file = _file_name("dynamic", per_channel, reduce_range)
    return _cached(source, [], "onnxruntime", file, write)


def _file_name(kind: str, per_channel: bool, reduce_range: bool) -> str:
    return f"{kind}{'-per-tensor' * (not per_channel)}{'-7-bits' * reduce_range}.onnx"


def nncf_quantized(source: Path, calibration: Sequence[Feed]) -> Any:
    import nncf
    import openvino

    return nncf.quantize(
        openvino.Core().read_model(source),
        nncf.Dataset(calibration),
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if source.stem in zoo.TRANSFORMERS else None,
    )


def openvino_static(source: Path, calibration: Sequence[Feed]) -> Path:
    def write(target: Path) -> None:
        import openvino

        openvino.save_model(nncf_quantized(source, calibration), target, compress_to_fp16=False)

    return _cached(source, calibration, "nncf", "model.xml", write)


def _cached(
    source: Path, calibration: Sequence[Feed], tool: str, file: str, write: Callable[[Path], None]
) -> Path:
    return zoo.kept(source, calibration, tool, f"{version(tool)} {file}".encode(), file, write)


def onnxruntime_session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_runner(path: Path, threads: int) -> Runner:
    session = onnxruntime_session(path, threads)
    return lambda feed: session.run(None, feed)


def openvino_runner(path: Path, threads: int, example: Feed | None, float_type: str) -> Runner:
    """Compiled for the example's shapes alone, which is OpenVINO's fastest form; or for any."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if example is not None:
        model.reshape({name: list(value.shape) for name, value in example.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": float_type}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


def openvino_has_bfloat16() -> bool:
    try:
        import openvino
    except ImportError:
        return False
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
