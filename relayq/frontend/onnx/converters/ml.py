"""The `ai.onnx.ml` operators that prepare features, and linear models: what scikit-learn exports.

Their parameters are attributes, and most of them give float32 whatever they take.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from relayq import ops
from relayq.frontend import compose
from relayq.frontend.onnx.call import Call, converts
from relayq.ir import Array, Node, const, fixed
from relayq.ir.types import require
from relayq.ops import indexing

Floats = Sequence[float]


def _floats(call: Call, x: Node) -> Node:
    return compose.cast(x, call.computed_as("float32"))


def samples(call: Call, x: Node) -> Node:
    """A row of floats for each sample. A vector is one sample."""
    require(x.rank in (1, 2), f"it takes a row for each sample, not {x.type}")
    return _floats(call, compose.unsqueeze(x, 0) if x.rank == 1 else x)


def _by_feature(values: Floats, x: Node) -> Node:
    return const(values[0] if len(values) == 1 else values, x.dtype)


def _matches(x: Node, keys: ArrayLike) -> Node:
    """Whether each element is each key, along a new last axis. NaN matches NaN."""
    x, keys = compose.unsqueeze(x, -1), np.asarray(keys, x.dtype)
    equal = ops.equal(x, const(keys))
    return ops.where(ops.equal(x, x), equal, const(np.isnan(keys))) if any(keys != keys) else equal


# Features


@converts("ai.onnx.ml.Scaler")
def scaler(call: Call, x: Node, *, offset: Floats = (0,), scale: Floats = (1,)) -> Node:
    x = x if compose.is_float(x) else _floats(call, x)
    return _floats(call, (x - _by_feature(offset, x)) * _by_feature(scale, x))


@converts("ai.onnx.ml.Normalizer")
def normalizer(call: Call, x: Node, *, norm: str = "MAX") -> Node:
    """MAX is the largest magnitude, as in scikit-learn and in ONNX's reference."""
    require(norm in ("MAX", "L1", "L2"), f"{norm!r} is not a norm")
    x = _floats(call, x)
    if norm == "L2":
        size = ops.sqrt(compose.reduce(ops.reduce_sum, x * x, [-1]))
    else:
        total = ops.reduce_sum if norm == "L1" else ops.reduce_max
        size = compose.reduce(total, ops.absolute(x), [-1])
    return x / ops.where(ops.equal(size, const(0.0)), const(1.0), size)


@converts("ai.onnx.ml.Imputer")
def imputer(
    call: Call,
    x: Node,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    replaced = replaced_value_float if compose.is_float(x) else replaced_value_int64
    values = imputed_value_floats if compose.is_float(x) else imputed_value_int64s
    require(values, f"it has no values for {x.dtype}")
    if math.isnan(replaced):
        return ops.where(ops.equal(x, x), x, _by_feature(values, x))
    return ops.where(ops.equal(x, compose.scalar(replaced, x)), _by_feature(values, x), x)


@converts("ai.onnx.ml.Binarizer")
def binarizer(call: Call, x: Node, *, threshold: float = 0.0) -> Node:
    limit = threshold if compose.is_float(x) else math.floor(threshold)
    return compose.cast(ops.less(compose.scalar(limit, x), x), x.dtype)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(call: Call, x: Node, indices: Node) -> Node:
    taken = ops.take(x, compose.flatten(indices), axis=x.rank - 1)
    return compose.unsqueeze(taken, 0) if x.rank == 1 else taken


@converts("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(call: Call, *inputs: Node, inputdimensions: Sequence[int]) -> Node:
    """Each input is cut, or filled with zeros, to its stated width."""
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        x = samples(call, compose.flatten(x, 1) if x.rank > 2 else x)
        spare = width - fixed(x.shape[1:])[0]
        padded = ops.pad(x, pad_width=[(0, 0), (0, spare)]) if spare > 0 else x
        parts.append(compose.narrow(padded, 1, 0, width))
    return compose.concatenate(parts, 1)


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(call: Call, x: Node, *, cats_int64s: Sequence[int], zeros: int = 1) -> Node:
    hot = _floats(call, _matches(compose.cast(x, "int64"), cats_int64s))
    if zeros:
        return hot
    # An unknown category must fail, as an index beyond this table of one entry does.
    unknown = 1 - compose.cast(compose.reduce(ops.reduce_max, hot, [-1]), "int64")
    return hot * _floats(call, ops.take(const([1], "int64"), unknown, axis=0))


@converts("ai.onnx.ml.LabelEncoder")
def label_encoder(
    call: Call,
    x: Node,
    *,
    keys_floats: Floats = (),
    keys_int64s: Sequence[int] = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Sequence[int] = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Array | None = None,
) -> Node:
    keys = np.asarray(keys_floats or keys_int64s) if keys_tensor is None else keys_tensor
    listed = np.array(values_floats or values_int64s, "float32" if values_floats else "int64")
    values = listed if values_tensor is None else values_tensor
    require(keys.size and keys.shape == values.shape, "it must have one value for each key")
    default = default_float if values.dtype.kind == "f" else default_int64
    table = np.append(default if default_tensor is None else default_tensor, values)
    places = compose.cast(_matches(x, keys), "int32") * const(np.arange(keys.size) + 1, "int32")
    place = compose.squeeze(compose.reduce(ops.reduce_max, places, [-1]), -1)
    return ops.take(const(table, call.computed_as(values.dtype.name)), place, axis=0)


# Models


def linear(x: Node, coefficients: ArrayLike, intercepts: ArrayLike) -> Node:
    """`coefficients` holds a row of weights for each result."""
    weight = np.reshape(coefficients, (-1, *fixed(x.shape[1:])))
    y = ops.dense(x, const(weight, "float32"))
    return y + const(intercepts, "float32") if np.size(intercepts) else y


def transformed(scores: Node, post_transform: str) -> Node:
    match post_transform:
        case "LOGISTIC":
            return ops.sigmoid(scores)
        case "SOFTMAX":
            return ops.softmax(scores, axis=1)
        case "SOFTMAX_ZERO":  # a score of zero takes no share
            is_zero = ops.less_equal(ops.absolute(scores), const(1e-7))
            shares = ops.softmax(ops.where(is_zero, const(-math.inf), scores), axis=1)
            return ops.where(is_zero, const(0.0), shares)
        case "PROBIT":
            return _inverse_erf(scores * 2 - 1) * math.sqrt(2)
    require(post_transform == "NONE", f"{post_transform!r} is not a transform of scores")
    return scores


def _inverse_erf(x: Node) -> Node:
    """Winitzki's approximation, which is what other runtimes compute."""
    a, log = 0.147, ops.log((1 - x) * (1 + x))
    middle = log * 0.5 + 2 / (math.pi * a)
    size = ops.sqrt(ops.sqrt(middle * middle - log / a) - middle)
    return ops.where(ops.less(x, const(0.0)), -size, size)


def best_label(scores: Node, labels: Sequence[int]) -> Node:
    require(scores.shape[1] == len(labels), f"it has {len(labels)} labels for {scores.type}")
    best = compose.squeeze(indexing.argmax(scores, axis=1), 1)
    return ops.take(const(labels, "int64"), best, axis=0)


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    call: Call,
    x: Node,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Node:
    y = linear(samples(call, x), coefficients, intercepts)
    require(y.shape[1] == targets, f"its coefficients do not make {targets} targets of {x.type}")
    return transformed(y, post_transform)


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    call: Call,
    x: Node,
    *,
    classlabels_ints: Sequence[int],
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int = 0,  # how it was trained
    post_transform: str = "NONE",
) -> tuple[Node, Node]:
    scores = linear(samples(call, x), coefficients, intercepts)
    if scores.shape[1] == 1 and len(classlabels_ints) == 2:
        scores = compose.concatenate([-scores, scores], 1)
    return best_label(scores, classlabels_ints), transformed(scores, post_transform)


@converts("ai.onnx.ml.ZipMap")
def zip_map(
    call: Call,
    x: Node,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Node:
    """A module has no dicts, so the scores stay a matrix, with a column for each label."""
    return samples(call, x)
