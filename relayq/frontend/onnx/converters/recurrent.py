"""RNN, GRU and LSTM: for each direction, a dense layer over all steps and then the recurrence."""

import warnings
from collections.abc import Sequence
from typing import Any

from relayq import ops
from relayq.errors import AccuracyWarning
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.frontend.onnx.state import NEXT
from relayq.ir import Node
from relayq.ir.types import require
from relayq.ops import recurrent
from relayq.ops.cells import Activation

_OPS = {"RNN": recurrent.rnn, "GRU": recurrent.gru, "LSTM": recurrent.lstm}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# The activations that take an alpha, or an alpha and a beta, with their defaults.
_PARAMETERS = {
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}


@converts(*_OPS)
def recurrent_layer(
    call: Call,
    x: Node,
    weight: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    hidden: Node | None = None,
    memory: Node | None = None,
    peepholes: Node | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> list[Node]:
    op, directions = _OPS[call.op_type], _REVERSED[direction]
    x = compose.move_axis(x, layout, 0)
    require(x.rank == 3, f"its input must have three axes, not {x.rank}")
    steps, batch, _ = x.shape
    shape = (len(directions), batch, recurrence.shape[2])
    blank = compose.move_axis(compose.zeros(shape, x.dtype), 0, layout)
    given = [hidden, memory] if op is recurrent.lstm else [hidden]
    initial = [_initial(call, state, blank, n) for n, state in enumerate(given)]
    lengths = lengths or compose.broadcast_to(compose.size_scalar(steps, "int32"), (batch,))
    functions = _activations(activations, activation_alpha, activation_beta)
    each = len(op.defaults["activations"])

    results = []
    for index, reverse in enumerate(directions):
        gates = ops.dense(x, compose.pick(weight, 0, index))
        extra = [compose.pick(peepholes, 0, index)] if peepholes else []
        if bias is not None:
            total, extra = _biases(compose.pick(bias, 0, index), extra, linear_before_reset)
            gates = gates + total
        elif linear_before_reset:
            extra = [compose.zeros(shape[2:], x.dtype)]
        attrs: dict[str, Any] = {"coupled": True} if input_forget else {}
        if functions:
            attrs["activations"] = functions[index * each :][:each] or functions
        states = (compose.pick(state, layout, index) for state in initial)
        operands = (gates, compose.pick(recurrence, 0, index), lengths, *states, *extra)
        node = op(*operands, reverse=reverse, clip=clip, **attrs)
        results.append([node[n] for n in range(1 + len(given))])

    outputs, *finals = zip(*results, strict=True)
    y = compose.stack(outputs, 1)
    y = compose.move_axis(y, 2, 0) if layout else y
    return _expose(call, y, [compose.stack(final, layout) for final in finals], any(directions))


def _biases(both: Node, extra: list[Node], linear_before_reset: int) -> tuple[Node, list[Node]]:
    """The bias of the projection, and the part that must stay inside the recurrence."""
    size = both.shape[0] // 2
    outer, inner = compose.split(both, 0, (size, size))
    if not linear_before_reset:
        return outer + inner, extra
    gates, candidate = compose.split(inner, 0, (size // 3 * 2, size // 3))
    return outer + ops.pad(gates, pad_width=[(0, size // 3)]), [candidate]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """The lists of alphas and betas hold entries only for the functions that take them."""
    supplies, functions = (iter(alphas), iter(betas)), []
    for name in map(str.lower, names):
        taken = map(next, supplies, _PARAMETERS.get(name, ()))
        alpha, beta = (*taken, 0.0, 0.0)[:2]
        functions.append((name, alpha, beta))
    return functions


def _state_name(call: Call, index: int) -> str:
    return f"{call.origin.alias or call.origin.layer}.{'hc'[index]}"


def _initial(call: Call, state: Node | None, blank: Node, index: int) -> Node:
    """A state that the model computes from its inputs is the model's to give, and stays."""
    exposed = call.scope.model.state
    if exposed is None or (state is not None and not call.builder.is_static(state)):
        return state or blank
    exposed.inputs.append(call.builder.variable(_state_name(call, index), blank.tensor))
    return exposed.inputs[-1]


def _expose(call: Call, y: Node, finals: list[Node], backwards: bool) -> list[Node]:
    exposed = call.scope.model.state
    if exposed is None:
        return [y, *finals]
    require(not call.scope.in_body, "its state is inside a loop or branch, and cannot be exposed")
    if backwards:
        problem = "also runs backwards, so feeding it in chunks differs from feeding it whole"
        warnings.warn(f"{call.origin.layer!r} {problem}", AccuracyWarning, stacklevel=2)
    names = [call.scope.source_name(name) for name in call.proto.output]
    y, *finals = call.builder.accept([y, *finals], names, call.origin)
    for index, final in enumerate(finals):
        exposed.outputs[_state_name(call, index) + NEXT] = final
    return [y, *finals]
