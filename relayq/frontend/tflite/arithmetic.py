"""Elementwise operators, reductions and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.tflite.call import Call, converts, shares_qparams
from relayq.frontend.tflite.codes import REACH, centred, has_bytes, rounded, term
from relayq.frontend.tflite.graph import Operator
from relayq.ir import Node, const, fixed
from relayq.ir.types import require
from relayq.ops import indexing
from relayq.ops.bounds import INT32_MAX
from relayq.passes.quantization.imported.operators import quantize_linear
from relayq.passes.quantization.realization.softmax import integer_softmax, is_short

_LEAST_NORM = 1e-6


def _clip(low: float, high: float) -> Callable[[Node], Node]:
    return functools.partial(ops.clip, a_min=low, a_max=high)


_FORMULAS: dict[str, Callable[..., Node]] = {
    "ADD": ops.add,
    "SUB": ops.subtract,
    "MUL": ops.multiply,
    "DIV": ops.divide,
    "POW": ops.power,
    "ADD_N": lambda *terms: functools.reduce(ops.add, terms),
    "ABS": ops.absolute,
    "NEG": ops.negative,
    "EXP": ops.exp,
    "LOG": ops.log,
    "SIN": ops.sin,
    "COS": ops.cos,
    "SQRT": ops.sqrt,
    "RSQRT": lambda x: const(1.0) / ops.sqrt(x),
    "SQUARE": lambda x: x * x,
    "FLOOR": ops.floor,
    "CEIL": ops.ceil,
    "ROUND": ops.rint,
    "RELU": ops.relu,
    "RELU6": _clip(0, 6),
    "RELU_0_TO_1": _clip(0, 1),
    "RELU_N1_TO_1": _clip(-1, 1),
    "ELU": lambda x: ops.where(ops.less(x, const(0.0)), ops.exp(x) - 1.0, x),
    "HARD_SWISH": lambda x: x * (_clip(0, 6)(x + 3.0) * (1 / 6)),
    "LOGISTIC": ops.sigmoid,
    "TANH": ops.tanh,
    "LOG_SOFTMAX": lambda x: ops.log_softmax(x, axis=x.rank - 1),
    "EQUAL": ops.equal,
    "NOT_EQUAL": lambda a, b: ops.bitwise_not(ops.equal(a, b)),
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "GREATER": lambda a, b: ops.less(b, a),
    "GREATER_EQUAL": lambda a, b: ops.less_equal(b, a),
    "LOGICAL_AND": ops.bitwise_and,
    "LOGICAL_OR": ops.bitwise_or,
    "LOGICAL_NOT": ops.bitwise_not,
    "SELECT_V2": ops.where,
    # The importer converts every operator's inputs and results.
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "CAST"), lambda x: x),
}
_REDUCTIONS = {
    "MEAN": ops.mean,
    "SUM": ops.reduce_sum,
    "REDUCE_PROD": ops.reduce_prod,
    "REDUCE_MAX": ops.reduce_max,
    "REDUCE_MIN": ops.reduce_min,
}


@converts(*_FORMULAS)
def formula(call: Call, *inputs: Node) -> Node:
    return call.activated(_FORMULAS[call.operator.kind](*inputs))


@converts("MAXIMUM", "MINIMUM", takes_codes=shares_qparams)
def extreme(call: Call, a: Node, b: Node) -> Node:
    return (ops.maximum if call.operator.kind == "MAXIMUM" else ops.minimum)(a, b)


@converts("SQUARED_DIFFERENCE", takes_codes=has_bytes)
def squared_difference(call: Call, a: Node, b: Node) -> Node:
    if not has_bytes(call.operator):
        return (a - b) * (a - b)
    (a, p), (b, q) = map(centred, (a, b), call.operator.inputs)
    parts = (a * b, -2 * p * q), (a * a, p * p), (b * b, q * q)
    return rounded(call.operator, *(term(*part, REACH**2) for part in parts))


@converts("PRELU", takes_codes=has_bytes)
def prelu(call: Call, x: Node, slope: Node) -> Node:
    if not has_bytes(call.operator):
        return ops.relu(x) - ops.relu(-x) * slope
    (x, p), (slope, q) = map(centred, (x, slope), call.operator.inputs)
    below = term(ops.minimum(x, const(0)) * slope, p * q, REACH**2)
    return rounded(call.operator, below, term(ops.maximum(x, const(0)), p, REACH))


@converts("LEAKY_RELU")
def leaky_relu(call: Call, x: Node) -> Node:
    return ops.leaky_relu(x, alpha=call.option("Alpha"))


@converts("GELU")
def gelu(call: Call, x: Node) -> Node:
    return ops.gelu(x, approximate=bool(call.option("Approximate")))


@converts("L2_NORMALIZATION")
def l2_normalization(call: Call, x: Node) -> Node:
    norm = ops.sqrt(ops.reduce_sum(x * x, axes=(x.rank - 1,)))
    return call.activated(x / ops.maximum(norm, const(_LEAST_NORM)))


@converts("MEAN", "REDUCE_PROD")
@converts("SUM", takes_codes=has_bytes)
@converts("REDUCE_MAX", "REDUCE_MIN", takes_codes=shares_qparams)
def reduction(call: Call, x: Node, axes: Node) -> Node:
    reduced = {compose.from_front(axis, x.rank) for axis in call.ints(axes)}
    if call.operator.kind == "SUM" and has_bytes(call.operator):
        steps, scale = centred(x, call.operator.inputs[0])
        reach = REACH * math.prod(fixed([x.shape[axis] for axis in reduced]))
        require(reach <= INT32_MAX, "its sums could overflow 32 bits")
        y = rounded(
            call.operator, term(compose.reduce(ops.reduce_sum, steps, reduced), scale, reach)
        )
    else:
        y = compose.reduce(_REDUCTIONS[call.operator.kind], x, reduced)
    if (scales := call.operator.outputs[0].scales) and compose.is_float(y):
        y = quantize_linear(y, *map(const, scales))  # at once, so that the sums stay integer
    return y if call.option("KeepDims") else compose.squeeze(y, *reduced)


@converts("ARG_MAX", "ARG_MIN", takes_codes=shares_qparams)
def search(call: Call, x: Node, axis: Node) -> Node:
    (along,) = call.ints(axis)
    op = indexing.argmax if call.operator.kind == "ARG_MAX" else indexing.argmin
    return compose.squeeze(op(x, axis=compose.from_front(along, x.rank)), along)


def _has_short_rows(operator: Operator) -> bool:
    is_plain = has_bytes(operator) and operator.options.get("Beta", 0) > 0
    return is_plain and is_short(operator.outputs[0].shape[-1])


@converts("SOFTMAX", takes_codes=_has_short_rows)
def softmax(call: Call, x: Node) -> Node:
    if compose.is_float(x):
        return ops.softmax(compose.scaled(x, call.option("Beta")), axis=x.rank - 1)
    _, scale = centred(x, call.operator.inputs[0])
    return rounded(call.operator, integer_softmax(x, scale * call.option("Beta"), x.rank - 1))
