"""What skl2onnx writes, against scikit-learn itself and ONNX Runtime."""

import numpy as np
import pytest

import relayq
from relayq.frontend import from_onnx
from support import run_onnxruntime, sqnr_db

skl2onnx = pytest.importorskip("skl2onnx")

from sklearn import compose, decomposition, ensemble, impute, linear_model, svm  # noqa: E402
from sklearn import preprocessing as prepare  # noqa: E402
from sklearn.neural_network import MLPClassifier, MLPRegressor  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning"
)

RNG = np.random.default_rng(0)
CLASS = RNG.integers(0, 4, 120)
X = (RNG.normal(size=(4, 6))[CLASS] + RNG.normal(size=(120, 6))).astype(np.float32)
RAW = X * np.float32([1, 10, 100, 0.1, 5, 1]) + np.float32([0, 500, -3, 7, 0, 0])
GAPS = np.where(RNG.random(X.shape) < 0.1, np.float32("nan"), RAW)
CATEGORIES = np.c_[np.rint(X[:, :2]) * 3, RAW[:, 2:]]
FOUR, TWO, AMOUNT = np.array([7, -3, 20, 1])[CLASS], CLASS % 2 * 5 + 2, X[:, 0] - X[:, 1] + CLASS
NAMES = np.array(["pear", "fig", "2", "lime"])[CLASS]
SMALL = {"hidden_layer_sizes": 16, "max_iter": 20, "random_state": 0}


def logistic(*steps):
    return make_pipeline(*steps, linear_model.LogisticRegression())


def columns():
    parts = prepare.OneHotEncoder(), prepare.OrdinalEncoder(), prepare.RobustScaler()
    return compose.make_column_transformer(*zip(parts, ([0], [1], [2, 3]), strict=True))


MODELS = {
    "perceptron": (make_pipeline(prepare.StandardScaler(), MLPClassifier(**SMALL)), RAW, FOUR),
    "binary perceptron": (MLPClassifier(**SMALL), X, TWO),
    "regressing perceptron": (MLPRegressor(**SMALL), X, AMOUNT),
    "logistic": (logistic(), X, FOUR),
    "binary logistic": (logistic(), X, TWO),
    "ridge": (linear_model.Ridge(), X, np.c_[AMOUNT, CLASS]),
    "linear SVC": (svm.LinearSVC(), X, FOUR),
    "binary linear SVC": (svm.LinearSVC(), X, TWO),
    "SVC, linear": (svm.SVC(kernel="linear"), X, FOUR),
    "SVC, polynomial": (svm.SVC(kernel="poly", coef0=1), X, TWO),
    "SVC, sigmoid": (svm.SVC(kernel="sigmoid"), X, FOUR),
    "SVR, far from 0": (svm.SVR(), X + 1000, AMOUNT),
    "PCA": (
        logistic(
            impute.SimpleImputer(),
            prepare.MinMaxScaler(),
            decomposition.PCA(4),
            prepare.Normalizer(),
        ),
        GAPS,
        FOUR,
    ),
    "columns": (logistic(columns()), CATEGORIES, FOUR),
    "thresholds": (logistic(prepare.Binarizer(threshold=0.3)), X, TWO),
}


def exported(model, x, y):
    return skl2onnx.to_onnx(model.fit(x, y), x[:1])


def results(imported, x):
    return list(relayq.build(*imported, target="reference").run({"X": x}).values())


def by_onnxruntime(proto, x):
    values = run_onnxruntime(proto, {"X": x}).values()
    return [[list(row.values()) for row in v] if isinstance(v, list) else v for v in values]


@pytest.mark.parametrize("name", MODELS)
def test_an_export_computes_what_its_model_does(name):
    model, x, y = MODELS[name]
    proto = exported(model, x, y)
    got = results(from_onnx(proto), x)
    np.testing.assert_allclose(np.squeeze(got[0]), model.predict(x), atol=1e-3)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(got[1], model.predict_proba(x), atol=1e-4)
    for ours, theirs in zip(got, by_onnxruntime(proto, x), strict=True):
        assert ours.shape == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("y", [TWO, FOUR])
def test_an_svcs_probabilities_are_within_libsvms_own_tolerance(y):
    model = svm.SVC(probability=True, random_state=0)
    labels, probabilities = results(from_onnx(exported(model, X, y)), X)
    np.testing.assert_array_equal(labels, model.predict(X))
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=0.005)


def test_the_max_norm_is_the_largest_magnitude():
    model, x = prepare.Normalizer("max"), np.r_[X, 0 * X[:1]]
    np.testing.assert_allclose(
        *results(from_onnx(exported(model, x, None)), x), model.transform(x), 1e-6
    )


@pytest.mark.parametrize("model", [logistic(), MLPClassifier(**SMALL), svm.SVC()])
def test_labels_that_are_strings_become_indices_and_a_warning_says_so(model):
    proto = exported(model, X, NAMES)
    before = proto.SerializeToString()
    with pytest.warns(
        UserWarning, match="'output_label' gives indices.*'2', 'fig', 'lime', 'pear'"
    ):
        labels, _ = results(from_onnx(proto), X)
    np.testing.assert_array_equal(model.classes_[labels], model.predict(X))
    assert proto.SerializeToString() == before


def test_a_pipeline_quantizes_and_runs_on_kernels():
    model, x, y = MODELS["perceptron"]
    qmod = relayq.quantize(*from_onnx(exported(model, x, y)), [x[:40], x[40:80]])
    assert [layer.precision for layer in relayq.layers(qmod)] == ["int8", "int8"]
    built = relayq.build(qmod, threads=1)
    assert "interpreter" not in str(built.profile({"X": x}))
    labels, probabilities = built(x[80:])
    assert sqnr_db(model.predict_proba(x[80:]), probabilities) > 25
    assert np.mean(labels == model.predict(x[80:])) > 0.9


def test_a_category_that_training_never_met_is_refused_as_in_scikit_learn():
    imported = from_onnx(exported(*MODELS["columns"]))
    with pytest.raises(relayq.Error, match="index"):
        results(imported, CATEGORIES + 1)


def test_trees_are_refused_with_the_reason():
    with pytest.raises(relayq.Error, match=r"TreeEnsembleClassifier \(1x\)\. Trees have no layers"):
        from_onnx(exported(ensemble.RandomForestClassifier(2), X, FOUR))
