"""RNN, GRU and LSTM. ONNX's operators project their input themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relayq import ops
from relayq.export.onnx import codes, layers
from relayq.export.onnx.graph import Tensor
from relayq.export.onnx.writer import Operand, Writer, emits, ints
from relayq.ir import Node, fixed
from relayq.ops import recurrent

# ONNX's spelling of each activation, and how many of alpha and beta it takes.
_ACTIVATIONS = {
    name.lower(): (name, parameters)
    for parameters, names in enumerate(
        [
            ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
            ("Elu", "LeakyRelu", "ThresholdedRelu"),
            ("Affine", "HardSigmoid", "ScaledTanh"),
        ]
    )
    for name in names
}


@emits(*recurrent.CELLS)
def recurrence(w: Writer, node: Node) -> Sequence[Tensor]:
    """With int8 weights the state stays float, as no standard operator rounds it at each step."""
    op = node.op.extends or node.op
    gates, weight, lengths, *others = node.inputs
    count = 2 if op is recurrent.lstm else 1
    states, extra = others[:count], others[count:]

    def directed(x: Node | Tensor) -> Tensor:
        return w.op("Unsqueeze", x, ints(0))

    rows, hidden = fixed(weight.shape)
    x, projection, bias = _projection(w, gates, rows)
    attrs = _attributes(node)
    later = [w.constant(np.zeros(rows), gates.dtype)]
    if op is recurrent.gru and extra:
        later = [w.constant(np.zeros(rows - hidden), gates.dtype), w.tensor(extra.pop())]
        attrs["linear_before_reset"] = 1
    matrix = w.tensor(weight)
    if node.op is not op:
        # OpenVINO misreads or refuses a recurrence whose weights it sees as 8-bit codes.
        wide = w.cast(matrix, "int32")
        matrix = codes.stored(w, wide, np.int32(0), node.attrs["weight_scale"], axis=0)
    weights = map(directed, (projection, matrix, w.op("Concat", bias, *later, axis=0)))
    operands: list[Operand] = [x, *weights, lengths, *map(directed, (*states, *extra))]
    kind = op.name.removeprefix("nn.").upper()
    outputs, *finals = w.op_with_results(kind, 1 + count, *operands, hidden_size=hidden, **attrs)
    return w.op("Squeeze", outputs, ints(1)), *(w.op("Squeeze", y, ints(0)) for y in finals)


def _projection(w: Writer, gates: Node, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """An input, a matrix and a bias that give the gates: a float layer's, or else the identity."""
    bias = layers.channel_bias(gates, (ops.dense,))
    layer = gates if bias is None else gates.inputs[0]
    offset = w.constant(np.zeros(size) if bias is None else bias, gates.dtype)
    if layer.op is ops.dense:
        return w.tensor(layer.inputs[0]), w.tensor(layer.inputs[1]), offset
    zeros = w.op("Expand", np.zeros((), gates.dtype), ints(size, size))
    return w.tensor(gates), w.op("EyeLike", zeros), offset


def _attributes(node: Node) -> dict[str, Any]:
    attrs = node.attrs
    functions = [(*_ACTIVATIONS[name], alpha, beta) for name, alpha, beta in attrs["activations"]]
    return {
        "direction": "reverse" if attrs["reverse"] else "forward",
        "activations": [name for name, *_ in functions],
        "activation_alpha": [float(alpha) for _, taken, alpha, _ in functions if taken > 0],
        "activation_beta": [float(beta) for _, taken, _, beta in functions if taken > 1],
        "clip": None if attrs["clip"] is None else float(attrs["clip"]),
        "input_forget": 1 if attrs.get("coupled") else None,
    }
