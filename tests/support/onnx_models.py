"""Small ONNX models for tests, and their comparison with ONNX Runtime."""

import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper

import relayq
from support import run_onnxruntime


def normal(*shape):
    """Values that depend on the shape alone, so that no test depends on another."""
    return np.random.default_rng([len(shape), *shape]).standard_normal(shape).astype(np.float32)


def parse_onnx(text, opset=18, **initializers):
    """A model from a graph in ONNX's text syntax, followed by any functions of `local`."""
    others = ', "com.microsoft" : 1' * ("com.microsoft" in text)
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1{others}]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(map(_tensor, initializers, initializers.values()))
    return model


def _tensor(name, value):
    array = np.asarray(value)
    plain_float = array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic)
    return numpy_helper.from_array(array.astype(np.float32) if plain_float else array, name)


def one_node(op_type, *operands, opset=19, outputs=1, symbolic=False, **attrs):
    """A model and its feed. The first operand is the input; the rest are stored, or None."""
    x, *stored = operands
    names = ["x", *("" if value is None else f"c{n}" for n, value in enumerate(stored))]
    results = [f"y{n}" for n in range(outputs)]
    shape = [f"d{axis}" for axis in range(x.ndim)] if symbolic else x.shape
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attrs)],
        "g",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [_tensor(name, value) for name, value in zip(names[1:], stored, strict=True) if name],
    )
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), {"x": x}


def microsoft_node(op_type, *operands, fed=1, outputs=(0,), **attrs):
    """The same in ONNX Runtime's domain, with `fed` operands as inputs and only some outputs."""
    names = [f"x{n}" * (value is not None) for n, value in enumerate(operands)]
    feed = {name: np.array(x) for name, x in zip(names[:fed], operands, strict=False) if name}
    results = [f"y{n}" * (n in outputs) for n in range(max(outputs) + 1)]
    kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain="com.microsoft", **attrs)],
        "g",
        [helper.make_tensor_value_info(name, kinds[name], x.shape) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [_tensor(name, x) for name, x in zip(names[fed:], operands[fed:], strict=True) if name],
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def op_names(mod):
    return {node.op.name for node in mod.main.nodes}


def assert_matches_onnxruntime(model, *feeds, target="reference"):
    """One import serves every feed, and survives being written as text. Gives the module."""
    mod, params = relayq.frontend.from_onnx(model)
    relayq.assert_structural_equal(relayq.parse(str(mod)), mod)
    built = relayq.build(mod, params, target=target, threads=1)
    for feed in feeds:
        with warnings.catch_warnings(action="ignore", category=relayq.PerformanceWarning):
            expected, actual = run_onnxruntime(model, feed), built.run(feed)
        assert list(actual) == list(expected)
        for name, want in expected.items():
            assert (actual[name].shape, actual[name].dtype) == (want.shape, want.dtype), name
            np.testing.assert_allclose(actual[name], want, rtol=1e-4, atol=2e-5, err_msg=name)
    return mod
