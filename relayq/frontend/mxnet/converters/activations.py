"""Activations, softmax, and what is left of training's operators in inference."""

import math
from collections.abc import Callable

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.mxnet.converters.arithmetic import masked
from relayq.frontend.mxnet.registry import CONVERTERS, converts, supports
from relayq.frontend.relay import nn, tensors
from relayq.ir import Node
from relayq.ops import special

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "relu": lambda x: ops.relu(x),
    "sigmoid": lambda x: ops.sigmoid(x),
    "softrelu": lambda x: special.softplus(x),
    "softsign": lambda x: x / (1 + ops.absolute(x)),
    "tanh": lambda x: ops.tanh(x),
}
CONVERTERS.update({name: _ACTIVATIONS[name] for name in ("relu", "sigmoid", "softsign", "tanh")})
CONVERTERS["LogisticRegressionOutput"] = _ACTIVATIONS["sigmoid"]


@converts("Activation")
def activation(x: Node, *, act_type: str) -> Node:
    supports(act_type in _ACTIVATIONS, f"the act_type {act_type!r}")
    return _ACTIVATIONS[act_type](x)


def _below_zero(x: Node, value: Node) -> Node:
    return ops.where(ops.less(x, compose.scalar(0, x)), value, x)


@converts("LeakyReLU")
def leaky_relu(
    x: Node,
    gamma: Node | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Node:
    if act_type == "prelu" and gamma is not None:
        return _below_zero(x, x * gamma) if gamma.shape == (1,) else nn.prelu(x, gamma)
    if act_type == "elu":
        return _below_zero(x, special.expm1(x) * slope)
    if act_type == "selu":
        return _below_zero(x, special.expm1(x) * _SELU_ALPHA) * _SELU_SCALE
    if act_type == "gelu":
        return nn.gelu(x)
    supports(act_type in ("leaky", "rrelu"), f"the act_type {act_type!r}")
    return nn.leaky_relu(x, slope if act_type == "leaky" else (lower_bound + upper_bound) / 2)


@converts("hard_sigmoid")
def hard_sigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return tensors.clip(x * alpha + beta, 0, 1)


def _logits(x: Node, temperature: float | None) -> Node:
    return compose.scaled(x, 1 if temperature is None else 1 / temperature)


@converts("softmax")
def softmax(
    x: Node,
    length: Node | None = None,
    *,
    axis: int = -1,
    temperature: float | None = None,
    dtype: str | None = None,
    use_length: bool = False,
) -> Node:
    x = _logits(x, temperature)
    if length is None:
        return nn.softmax(x, axis)
    lengths = compose.unsqueeze(compose.cast(length, "int64"), axis)
    valid = ops.less(compose.positions(x, axis), lengths)
    return masked(nn.softmax(masked(x, valid, -math.inf), axis), valid, 0)


@converts("log_softmax")
def log_softmax(
    x: Node, *, axis: int = -1, temperature: float | None = None, dtype: str | None = None
) -> Node:
    return nn.log_softmax(_logits(x, temperature), axis)


@converts("SoftmaxActivation")
def softmax_activation(x: Node, *, mode: str = "instance") -> Node:
    supports(mode in ("instance", "channel"), f"the mode {mode!r}")
    return nn.softmax(x, 1 if mode == "channel" else -1)


@converts("SoftmaxOutput", "Softmax")
def softmax_output(
    x: Node,
    *,
    multi_output: bool = False,
    preserve_shape: bool = False,
    # These shape only the gradient.
    ignore_label: float = -1,
    use_ignore: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0,
) -> Node:
    if multi_output or preserve_shape:
        return nn.softmax(x, 1 if multi_output else -1)
    return compose.reshape(nn.softmax(compose.flatten(x, 1)), x.shape)


@converts("Dropout")
def dropout(x: Node, *, p: float = 0.5, mode: str = "training", axes: str = "") -> Node:
    supports(mode == "training" or p == 0, "dropping values at random in inference")
    return x


@converts("_copy", "identity", "BlockGrad", "stop_gradient", "make_loss")
@converts("LinearRegressionOutput", "MAERegressionOutput")
def identity(x: Node) -> Node:
    return x


@converts("MakeLoss")
def make_loss(x: Node, *, valid_thresh: float = 0, normalization: str = "null") -> Node:
    return x


@converts("SVMOutput")
def svm_output(
    x: Node, *, margin: float = 1, regularization_coefficient: float = 1, use_linear: bool = False
) -> Node:
    return x
