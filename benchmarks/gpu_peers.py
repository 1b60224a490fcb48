"""PyTorch and TensorRT on the GPU. Each runner is tied to the inputs that it was made for."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import onnx
import torch

from benchmarks import export, zoo
from benchmarks.contenders import Contenders
from benchmarks.workloads import Feed, Runner

Inputs = Mapping[str, torch.Tensor]


def on_gpu(feed: Feed) -> Inputs:
    return {name: torch.from_numpy(array).contiguous().cuda() for name, array in feed.items()}


def pytorch(name: str, dtype: str, inputs: Inputs) -> Runner:
    """Channels-last, with cuDNN's fastest algorithms, replayed as a graph as relayq's steps are."""
    torch.backends.cudnn.benchmark = True
    device, kind = next(iter(inputs.values())).device, getattr(torch, dtype)
    model = export.untrained(name).eval().to(device, kind, memory_format=torch.channels_last)
    named = dict(inputs)
    images = (
        [named.pop("data").to(kind, memory_format=torch.channels_last)] if "data" in named else []
    )

    @torch.no_grad()
    def forward() -> torch.Tensor:
        result = model(*images, **named)
        return result if isinstance(result, torch.Tensor) else result[0]

    for _ in range(3):
        forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def run(feed: Feed, keep: Any = forward) -> list[Any]:  # the graph points into the weights
        graph.replay()
        return [output.cpu().numpy()]

    return run


def tensorrt_int8(contenders: Contenders, inputs: Inputs) -> Runner:
    trt = importlib.import_module("tensorrt")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    graph, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(graph, logger)
    if not parser.parse(symmetric_qdq(contenders)):
        raise RuntimeError(str(parser.get_error(0)))
    for flag in ("INT8", "FP16"):
        if hasattr(trt.BuilderFlag, flag):  # newer versions take types from the file alone
            config.set_flag(getattr(trt.BuilderFlag, flag))
    shapes = builder.create_optimization_profile()
    for name, x in inputs.items():
        shapes.set_shape(name, *[tuple(x.shape)] * 3)
    config.add_optimization_profile(shapes)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(graph, config))
    context, stream = engine.create_execution_context(), torch.cuda.Stream()
    for name, x in inputs.items():
        context.set_input_shape(name, tuple(x.shape))
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    outputs = {
        name: torch.empty(tuple(context.get_tensor_shape(name)), device="cuda")
        for name in names
        if name not in inputs
    }
    for name, x in {**inputs, **outputs}.items():
        context.set_tensor_address(name, x.data_ptr())

    def run(feed: Feed, keep: Any = (runtime, engine)) -> list[Any]:
        if not context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("TensorRT could not run its engine")
        stream.synchronize()
        return [x.cpu().numpy() for x in outputs.values()]

    run({})
    return run


def symmetric_qdq(contenders: Contenders) -> bytes:
    """TensorRT takes only signed codes with no zero point, and float biases."""
    quantization = importlib.import_module("onnxruntime.quantization")
    feeds = iter(contenders.calibration[:8])
    is_transformer = contenders.source.stem in zoo.TRANSFORMERS
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(onnx.version_converter.convert_version(onnx.load(contenders.source), 17), path)
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            activation_type=quantization.QuantType.QInt8,
            op_types_to_quantize=["MatMul", "Gemm", "Conv"] if is_transformer else None,
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False},
        )
        return path.read_bytes()
