"""Support vector machines. One with a linear kernel is a single layer, and any other is two."""

import itertools
from collections.abc import Sequence

import numpy as np

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts, supports
from relayq.frontend.onnx.converters.ml import Floats, best_label, linear, samples, transformed
from relayq.ir import Array, Node, const
from relayq.ir.types import require

# How near libsvm lets the probability of one class against another come to 0 and 1.
_LEAST_PROBABILITY = 1e-7


def _decisions(
    x: Node, support_vectors: Floats, weights: Array, rho: Floats, kernel: str, params: Floats
) -> Node:
    """`weights` has a row for each decision, and a column for each support vector."""
    vectors = np.reshape(support_vectors, (weights.shape[1], -1))
    require(vectors.shape[1] == x.shape[1], f"it takes {vectors.shape[1]} features, not {x.type}")
    if kernel == "LINEAR":
        return linear(x, weights @ vectors, rho)
    require(kernel in ("POLY", "RBF", "SIGMOID"), f"{kernel!r} is not a kernel")
    gamma, offset, degree = params
    if kernel == "RBF":
        # Centred first, since the squares of distant points would cancel.
        centre = vectors.mean(0).astype(np.float32)
        x, vectors = x - const(centre), vectors - centre
        products = linear(x, 2 * gamma * vectors, -gamma * np.square(vectors).sum(1))
        similar = ops.exp(products - compose.reduce(ops.reduce_sum, x * x, [1]) * gamma)
    else:
        products = linear(x, gamma * vectors, [offset])
        similar = ops.power(products, const(degree)) if kernel == "POLY" else ops.tanh(products)
    return linear(similar, weights, rho)


@converts("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    call: Call,
    x: Node,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Node:
    x, weights = samples(call, x), np.array([coefficients])
    if n_supports:
        y = _decisions(x, support_vectors, weights, rho, kernel_type, kernel_params)
    else:
        y = linear(x, weights, rho)
    if one_class:
        y = ops.where(ops.less(const(0.0), y), const(1.0), const(-1.0))
    return transformed(y, post_transform)


@converts("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    call: Call,
    x: Node,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Node, Node]:
    """Each pair of classes has a decision, which is a vote for the first if it is positive."""
    classes = len(classlabels_ints)
    supports(sum(vectors_per_class), "a classifier without support vectors")
    require(len(rho) == classes * (classes - 1) // 2, "it must have one rho for each pair")
    pairs = list(itertools.combinations(range(classes), 2))
    owner = np.repeat(np.arange(classes), vectors_per_class)
    duals = np.reshape(coefficients, (classes - 1, owner.size))
    weights = np.array([duals[j - 1] * (owner == i) + duals[i] * (owner == j) for i, j in pairs])
    x = samples(call, x)
    scores = _decisions(x, support_vectors, weights, rho, kernel_type, kernel_params)
    wins = _against_each(compose.cast(ops.less(const(0.0), scores), "int32"), classes)
    label = best_label(compose.squeeze(ops.reduce_sum(wins, axes=[2]), 2), classlabels_ints)
    if prob_a:
        odds = ops.sigmoid(-(scores * const(prob_a, "float32") + const(prob_b, "float32")))
        odds = ops.clip(odds, a_min=_LEAST_PROBABILITY, a_max=1 - _LEAST_PROBABILITY)
        scores = _coupled(_against_each(odds, classes), classes)
    elif classes == 2:
        scores = compose.concatenate([-scores, scores], 1)
    return label, transformed(scores, post_transform)


def _against_each(shares: Node, classes: int) -> Node:
    """From the first class's share of each pair, that of class i against class j, at [:, i, j]."""
    first, second = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * first.size)
    places[first, second], places[second, first] = np.arange(2 * first.size).reshape(2, -1)
    none = compose.zeros((shares.shape[0], 1), shares.dtype)
    return ops.take(ops.concatenate(shares, 1 - shares, none, axis=1), const(places), axis=1)


def _coupled(r: Node, classes: int) -> Node:
    """The probabilities that best fit those of the pairs, which libsvm finds by iterating.

    They minimize p'Qp, and so are in proportion to the solution of (Q + 1) p = 1. That matrix is
    positive definite, so elimination needs no pivoting.
    """
    diagonal = ops.reduce_sum(r * r, axes=[1]) * const(np.eye(classes), "float32")
    q = diagonal - r * compose.transpose(r, (0, 2, 1))
    system = ops.pad(q, pad_width=[(0, 0), (0, 0), (0, 1)]) + 1
    for step, is_pivot in enumerate(np.eye(classes, dtype=bool)):
        row = compose.narrow(system, 1, step, 1)
        row = row / compose.narrow(row, 2, step, 1)
        others = system - compose.narrow(system, 2, step, 1) * row
        system = ops.where(const(is_pivot[:, None]), row, others)
    shares = ops.relu(compose.pick(system, 2, classes))
    return shares / ops.reduce_sum(shares, axes=[1])
