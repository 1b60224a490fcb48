"""Small networks for the tests of quantized ONNX, and what the peers make of a file."""

import sys
from collections import Counter

import numpy as np
import onnx
import pytest

import relayq
from support import run_onnxruntime, sqnr_db
from support.onnx_models import normal, parse_onnx

_LAYERS = ("Convolution", "Deconvolution", "FullyConnected")


def samples(*shape, count=6, name="x"):
    rng = np.random.default_rng(count)
    return [{name: rng.standard_normal(shape).astype(np.float32)} for _ in range(count)]


def residual_network():
    """Plain, depthwise and grouped convolutions, a residual, a join, pools and a classifier."""
    text = """g (float[n, 3, 12, 12] x) => (float[n, 10] y) {
        stem = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        a = Relu(stem)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        depthwise = Conv <pads = [1, 1, 1, 1], group = 16> (pooled, w2, b1)
        b = Relu(depthwise)
        grouped = Conv <group = 2> (b, w3, b1)
        sum = Add(grouped, pooled)
        c = Relu(sum)
        joined = Concat <axis = 1> (c, b)
        mean = GlobalAveragePool(joined)
        flat = Flatten(mean)
        y = Gemm <transB = 1> (flat, w4, b4)
    }"""
    weights = {
        "w1": normal(16, 3, 3, 3) / 5 + 0.05,
        "w2": normal(16, 1, 3, 3) / 3,
        "w3": normal(16, 8, 1, 1) / 3 - 0.1,
        "w4": normal(10, 32) / 5,
    }
    return parse_onnx(text, b1=normal(16) / 4, b4=normal(10), **weights)


def transformer_block():
    text = """g (float[n, t, 16] x) => (float[n, t, 16] y) {
        normed = LayerNormalization(x, gain)
        q = MatMul(normed, wq)
        v = MatMul(normed, wv)
        keys = Transpose <perm = [0, 2, 1]> (normed)
        scores = MatMul(q, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        wide = MatMul(mixed, w1)
        biased = Add(wide, b1)
        curved = Gelu(biased)
        narrow = MatMul(curved, w2)
        y = Add(narrow, x)
    }"""
    weights = {"wq": normal(16, 16) / 16, "wv": normal(16, 16).T / 4, "w1": normal(16, 32) / 4}
    others = {"w2": normal(32, 16) / 6, "b1": normal(32), "gain": normal(16) / 8 + 1}
    return parse_onnx(text, 20, **weights, **others)


def agreement(mod, model, feeds, target="reference"):
    """The least SQNR of any output, between a module and ONNX Runtime on a model."""
    built = relayq.build(mod, target=target, threads=1)
    theirs, ours = [run_onnxruntime(model, f) for f in feeds], [built.run(f) for f in feeds]
    assert list(ours[0]) == list(theirs[0])

    def joined(results, name):
        return np.concatenate([result[name].ravel() for result in results]).astype(np.float64)

    assert all(np.ptp(joined(theirs, name)) > 0 for name in theirs[0])
    return min(sqnr_db(joined(theirs, name), joined(ours, name)) for name in theirs[0])


def scales(mod):
    """What `relayq.layers` says of each layer, in a form that compares."""
    rows = [
        (
            row.precision,
            np.asarray(row.input_scale).tolist(),
            row.input_zero_point,
            np.asarray(row.weight_scale).tolist(),
        )
        for row in relayq.layers(mod)
        # Attention has no scales. It is int16 on the CPU, and float in a file.
        if row.op != "nn.batch_matmul" or row.weight_scale is not None
    ]
    return sorted(rows, key=str)


def onnxruntime_operators(path):
    """How often each operator occurs once ONNX Runtime has fused what it can."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.fused.onnx"
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def compile_with_openvino(path):
    """The compiled model, and the precision in which each of its layers runs."""
    sys.modules["openvino_telemetry"] = None  # it reports usage otherwise
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0  # with VNNI, it rounds float inputs once more
    model = pytest.importorskip("openvino").Core().compile_model(str(path), "CPU", options)
    facts = [op.get_rt_info() for op in model.get_runtime_model().get_ops()]
    layers = [fact for fact in facts if fact["layerType"].astype(str) in _LAYERS]
    return model, [fact["runtimePrecision"].astype(str) for fact in layers]


def quantized_by_onnxruntime(model, folder, feeds=None, **options):
    """The path of ONNX Runtime's static quantization, or without `feeds` of its dynamic one."""
    tools = pytest.importorskip("onnxruntime.quantization")
    source, target = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, source)
    options = {
        k: getattr(tools.QuantType, v) if k.endswith("_type") else v for k, v in options.items()
    }
    if feeds is None:
        tools.quantize_dynamic(source, target, **options)
        return target
    remaining = iter(feeds)

    class Reader(tools.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    form = getattr(tools.QuantFormat, options.pop("form"))
    tools.quantize_static(source, target, Reader(), quant_format=form, **options)
    return target
