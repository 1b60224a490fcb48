"""Nodes that no converter takes, typed by ONNX's own inference and run by `onnx.reference`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TypeProto

from relayq.errors import Error
from relayq.frontend import compose
from relayq.frontend.onnx import functions
from relayq.frontend.onnx.call import Call, Value, supports
from relayq.frontend.onnx.loading import dtype_name, subgraphs
from relayq.frontend.onnx.precision import computed_dtype
from relayq.ir import Array, Dim, Node, TensorType, const, dims, fixed
from relayq.ir.types import symbols_in
from relayq.ops.fallback import reference

RANDOM = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip
# What a symbolic size is, in a trial run that only looks for the ranks of the results.
_TRIAL_SIZE = 8


def can_run(op_type: str, opset: int) -> bool:
    """Whether the `onnx` package implements the operator, and on tensors of numbers."""
    from onnx.reference.ops import load_op  # noqa: PLC0415 - slow, and few models come here

    schema = functions.schema(op_type, opset)
    if schema is None:
        return False
    try:
        if not functions.is_defined(schema):
            load_op("", op_type, opset)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    optional = schema.FormalParameterOption.Optional
    required = (p for p in (*schema.inputs, *schema.outputs) if p.option != optional)
    return all(
        any(t.startswith("tensor(") and "string" not in t for t in p.types) for p in required
    )


def convert(call: Call, inputs: Sequence[Value | None]) -> list[Node | None]:
    operands = [value for value in inputs if isinstance(value, Node)]
    plain = len(operands) == sum(value is not None for value in inputs)
    supports(plain and not subgraphs(call.proto), "this use of sequences or nested graphs")
    supports(can_run(call.op_type, call.opset), "this form of the operator")
    proto = _anonymous(call.proto)
    attrs = {
        "kind": call.op_type,
        "opset": call.opset,
        "node": np.frombuffer(proto.SerializeToString(), np.uint8),
    }
    known = [call.builder.number(x) if call.builder.is_static(x) else None for x in operands]
    if all(value is not None for value in known) and call.op_type not in (*RANDOM, "Dropout"):
        results = list(map(const, reference.evaluate(*known, results=None, **attrs)))
    else:
        types = _result_types(call, proto, operands, known, attrs)
        node = reference(*operands, results=types, **attrs)
        results = [node[index] for index in range(len(types))]
    inside = (compose.cast(x, computed_dtype(x.dtype)) for x in results)
    return [next(inside) if name else None for name in proto.output]


def _anonymous(node: NodeProto) -> NodeProto:
    """The node with a distinct, short name for each tensor."""
    inputs = [name and f"x{index}" for index, name in enumerate(node.input)]
    outputs = [name and f"y{index}" for index, name in enumerate(node.output)]
    return NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)


def _result_types(
    call: Call,
    proto: NodeProto,
    operands: Sequence[Node],
    known: Sequence[Array | None],
    attrs: dict[str, Any],
) -> list[TensorType]:
    inferred = _infer(call, proto, operands, known)
    kinds = [inferred.get(name, TypeProto()).tensor_type for name in proto.output if name]
    spelled = {str(size): size for operand in operands for size in operand.shape}

    def size(dim: Any) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return spelled.get(dim.dim_param) or call.builder.data_symbol("size")

    if all(kind.HasField("shape") for kind in kinds):
        return [TensorType(map(size, k.shape.dim), dtype_name(k.elem_type)) for k in kinds]
    # Made-up integers would be wrong indices and sizes, so ask for the real ones if they exist.
    for x, value in zip(operands, known, strict=True):
        if value is None and not compose.is_float(x):
            call.request(x)
    trial = [_trial_value(x) if v is None else v for x, v in zip(operands, known, strict=True)]
    return [
        TensorType([call.builder.data_symbol("size") for _ in result.shape], result.dtype)
        for result in reference.evaluate(*trial, results=None, **attrs)
    ]


def _infer(
    call: Call, proto: NodeProto, operands: Sequence[Node], known: Sequence[Array | None]
) -> dict[str, TypeProto]:
    schema = functions.schema(call.op_type, call.opset)
    if schema is None:
        raise Error(f"opset {call.opset} has no such operator")
    names = [name for name in proto.input if name]
    types = dict(zip(names, map(functions.type_proto, operands), strict=True))
    pairs = zip(names, known, strict=True)
    data = {name: onnx.numpy_helper.from_array(v) for name, v in pairs if v is not None}
    imports = [onnx.helper.make_opsetid("", call.opset)]
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, proto, {"": TypeProto(), **types}, data, opset_imports=imports
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as problem:
        raise Error(str(problem)) from None


def _trial_value(x: Node) -> Array:
    sizes = dict.fromkeys(symbols_in(x.type), _TRIAL_SIZE)
    return np.ones(fixed(dims.substitute(size, sizes) for size in x.shape), x.dtype)
