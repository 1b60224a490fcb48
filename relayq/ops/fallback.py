"""One ONNX node, run by the reference implementation in the `onnx` package."""

import contextlib
import functools
from typing import Any

import numpy as np

from relayq.errors import Error
from relayq.ir import Array, Node, Op, TensorType
from relayq.ir.types import require


def _reference_type(
    *operands: TensorType, kind: str, opset: int, node: Array, results: tuple[TensorType, ...]
) -> tuple[TensorType, ...]:
    """`node` is a serialized NodeProto. Operands and results are the ones that it names."""
    require(node.dtype == np.uint8 and node.ndim == 1, "the node must be a vector of bytes")
    return results


@functools.lru_cache(maxsize=256)
def _evaluator(node: bytes, opset: int) -> tuple[Any, list[str]]:
    import onnx.reference  # noqa: PLC0415 - slow to load, and few models need it

    proto = onnx.NodeProto.FromString(node)
    inputs, outputs = ([name for name in side if name] for side in (proto.input, proto.output))
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([proto], "g", [*map(untyped, inputs)], [*map(untyped, outputs)])
    return onnx.reference.ReferenceEvaluator(graph, opsets={"": opset}), inputs


def _reference(*operands: Array, kind: str, opset: int, node: Array, results: Any) -> list[Array]:
    try:
        evaluator, names = _evaluator(node.tobytes(), opset)
        # Copies, because some of its operators write to their inputs.
        feed = dict(zip(names, map(np.array, operands), strict=True))
        return [np.asarray(value) for value in evaluator.run(None, feed)]
    except Exception as problem:  # it raises every kind, down to AssertionError
        raise Error(f"onnx.reference cannot run this {kind}: {problem}") from problem


# Not pure: some ONNX operators draw random numbers.
reference = Op("onnx.reference", _reference_type, _reference, pure=False)


def warm_up(node: Node) -> None:
    """Loading `onnx.reference` takes most of a second, which no call should have to wait for."""
    if node.op is reference:
        with contextlib.suppress(Exception):  # it is reported if the node ever runs
            _evaluator(node.attrs["node"].tobytes(), node.attrs["opset"])
