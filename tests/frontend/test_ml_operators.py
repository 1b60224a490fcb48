"""The forms of `ai.onnx.ml` operators that skl2onnx seldom writes."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import relayq
from support.onnx_models import assert_matches_onnxruntime, normal, one_node, parse_onnx

X = normal(5, 3)
WHOLE = np.int64([[1, -2, 0], [0, 0, 0], [7, 1, 3]])
GAPS = np.float32([[1, np.nan, 2.5], [np.nan, 0, 4]])
WEIGHTS = {"coefficients": [0.1, 0.05, -0.1, 0, 0, 0, 0.02, 0.1, 0.05], "intercepts": [0.5, 0, 0.4]}
CLASSIFIER = {**WEIGHTS, "classlabels_ints": [9, 4, -1], "outputs": 2}
TABLES = {
    f"{part}_tensor": numpy_helper.from_array(np.array(value))
    for part, value in {"keys": [7, 0], "values": [0.5, 2], "default": [-9.0]}.items()
}


def in_ml_domain(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 4))
    return model


@pytest.mark.parametrize(
    ("op_type", "operands", "attrs"),
    [
        ("Scaler", [WHOLE], {"offset": [0.5], "scale": [3.0]}),
        ("Scaler", [X + np.full(3, 1e9)], {"offset": [1e9] * 3, "scale": [1.0, 2.0, 3.0]}),
        ("Normalizer", [WHOLE], {"norm": "L1"}),
        ("Normalizer", [X[0]], {"norm": "L2"}),
        ("Imputer", [WHOLE], {"imputed_value_int64s": [4, 5, 6], "replaced_value_int64": 1}),
        ("Imputer", [GAPS], {"imputed_value_floats": [8.0], "replaced_value_float": np.nan}),
        ("ArrayFeatureExtractor", [X[0], [[2], [0]]], {}),
        ("ArrayFeatureExtractor", [normal(2, 3, 4), [3, 3]], {}),
        ("FeatureVectorizer", [X, normal(5, 2, 2)], {"inputdimensions": [5, 3]}),
        ("OneHotEncoder", [X * 2], {"cats_int64s": [1, -1, 0]}),
        ("LabelEncoder", [GAPS], {"keys_floats": [np.nan, 2.5], "values_int64s": [2**40 + 1, 3]}),
        (
            "LabelEncoder",
            [WHOLE],
            {"keys_int64s": [1], "values_floats": [0.5], "default_float": 3.0},
        ),
        ("LabelEncoder", [WHOLE], TABLES),
        ("LinearClassifier", [X], {**CLASSIFIER, "post_transform": "SOFTMAX_ZERO"}),
        ("LinearClassifier", [X[0]], {**CLASSIFIER, "post_transform": "LOGISTIC"}),
        (
            "LinearRegressor",
            [X],
            {"coefficients": [0.1] * 3, "intercepts": [0.5], "post_transform": "PROBIT"},
        ),
        (
            "SVMRegressor",
            [X],
            {
                "coefficients": [1.0, 2.0, 3.0],
                "rho": [0.5],
                "one_class": 1,
                "n_supports": 0,
                "kernel_params": [0.0] * 3,
            },
        ),
    ],
)
def test_an_operator_matches_onnxruntime(op_type, operands, attrs):
    model, feed = one_node(op_type, *operands, domain="ai.onnx.ml", **attrs)
    assert_matches_onnxruntime(in_ml_domain(model), feed)


def test_one_row_of_weights_decides_between_two_labels():
    attrs = {"coefficients": [1.0, 0, 0], "classlabels_ints": [8, 3], "post_transform": "LOGISTIC"}
    model, _ = one_node("LinearClassifier", X, domain="ai.onnx.ml", outputs=2, **attrs)
    labels, scores = relayq.build(*relayq.frontend.from_onnx(model), target="reference")(X)
    np.testing.assert_array_equal(labels, np.where(X[:, 0] > 0, 3, 8))
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(X[:, :1] * [1, -1])), 1e-6)


def test_an_index_never_stands_for_a_string_in_arithmetic():
    text = "g (int64[n] x) => (string[n] y, int64[n] z) { y = Gather(t, x)  z = Cast<to = 7>(y) }"
    model = parse_onnx(text)
    model.graph.initializer.append(helper.make_tensor("t", TensorProto.STRING, [2], [b"5", b"9"]))
    with pytest.raises(relayq.Error, match="Cast node 'z' computes with strings"):
        relayq.frontend.from_onnx(model)
