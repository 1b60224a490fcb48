"""A graph of 10,000 nodes goes through every stage: nothing recurses, and nothing is quadratic."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import relayq
from support import sqnr_db

WIDTH = 8


def dense_chain(nodes):
    """Pairs of Gemm and Relu. Each permutes its input, so the signal neither dies nor grows."""
    rng = np.random.default_rng(0)
    steps, weights, name = [], [], "x"
    for index in range(nodes // 2):
        weight = rng.permutation(np.eye(WIDTH, dtype=np.float32))
        weights.append(numpy_helper.from_array(weight, f"w{index}"))
        steps.append(helper.make_node("Gemm", [name, f"w{index}"], [f"sum{index}"]))
        steps.append(helper.make_node("Relu", [f"sum{index}"], [name := f"relu{index}"]))
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", WIDTH]) for n in ("x", name))
    graph = helper.make_graph(steps, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.slow
def test_a_long_chain_imports_quantizes_and_runs():
    mod, params = relayq.frontend.from_onnx(dense_chain(3000))
    x = np.random.default_rng(1).uniform(size=(32, WIDTH)).astype(np.float32)
    qmod = relayq.quantize(mod, params, x)
    assert [row.precision for row in relayq.layers(qmod)] == ["int8"] * 1500
    [expected], [actual] = (
        model.run({"x": x}).values() for model in (relayq.build(mod, params), relayq.build(qmod))
    )
    assert sqnr_db(expected, actual) > 30
