"""Files as they come: their containers, their damage, their weights, names and float types."""

import numpy as np
import onnx
import pytest

import relayq
from relayq.frontend import from_onnx
from support.onnx_models import assert_matches_onnxruntime, normal, op_names, parse_onnx

WEIGHT, BIAS = normal(3, 2, 1, 1), normal(3)


def network():
    return parse_onnx(
        """g (float[3] b, float[n, 2, 4, 4] x) => (float[] y) {
            [first] c = Conv(x, w, b)  scaled = Mul(c, gain)  y = Resize(scaled, "", scales) }""",
        w=WEIGHT, b=BIAS, gain=2.0, scales=[1.0, 1.0, 2.0, 2.0], unused=normal(5),
    )  # fmt: skip


def run(model, *inputs):
    return relayq.build(*from_onnx(model), target="reference")(*inputs)


def save_external(folder):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_every_container_gives_the_same_module_and_none_is_changed(tmp_path):
    model, path = network(), tmp_path / "model.onnx"
    data = model.SerializeToString()
    path.write_bytes(data)
    expected, _ = from_onnx(model)
    assert model.SerializeToString() == data
    for source in (data, path, str(path), save_external(tmp_path / "external")):
        mod, params = from_onnx(source)
        relayq.assert_structural_equal(mod, expected)
        np.testing.assert_array_equal(params["w"], WEIGHT)


def test_only_float_tensors_used_as_data_are_params_and_inputs_come_first():
    mod, params = from_onnx(network())
    assert list(params) == ["w", "b"]
    assert [param.name for param in mod.main.params] == ["x", "w", "b"]


def test_nodes_remember_their_source():
    nodes = from_onnx(network())[0].main.nodes
    made = [(n.op.name, n.name) for n in nodes if n.origin == ("c", "Conv", "first")]
    assert made == [("nn.conv", None), ("reshape", None), ("add", "c")]
    assert all(node.origin for node in nodes if node.inputs)


def test_nodes_may_come_in_any_order():
    shuffled = network()
    shuffled.graph.node.reverse()
    relayq.assert_structural_equal(from_onnx(shuffled)[0], from_onnx(network())[0])


def test_an_output_may_be_an_input_a_weight_or_another_output():
    model = parse_onnx(
        """g (float[2] x) => (float[2] x, float[2] a, float[2] b, float[3] c) {
            a = Neg(x)  b = Identity(a)  c = Identity(w) }""",
        w=BIAS,
    )
    assert_matches_onnxruntime(model, {"x": normal(2)})


def test_a_long_chain_imports_without_recursion():
    chain = " ".join(f"t{n + 1} = Add(t{n}, one)" for n in range(10_000))
    model = parse_onnx(f"g (int64[2] t0) => (int64[2] t10000) {{ {chain} }}", one=1)
    assert run(model, np.array([0, 5])).tolist() == [10_000, 10_005]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is not ONNX"),
        (network().SerializeToString().replace(b"Conv", b"Con\xff"), "not UTF-8"),
        (b"<html>Not found</html>", "is not ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
    ids=["missing", "empty", "damaged", "web page", "pointer"],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, message):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(relayq.Error, match=rf"model\.onnx.*{message}"):
        from_onnx(path)


def test_every_truncation_is_refused():
    model = network()
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(relayq.Error, match="truncated"):
            from_onnx(data[:length])


def test_external_data_must_be_present_whole_and_in_the_models_folder(tmp_path):
    path = save_external(tmp_path / "model")
    with pytest.raises(relayq.Error, match="pass the model's path"):
        from_onnx(path.read_bytes())
    moved = path.with_name("data").rename(tmp_path / "data")
    with pytest.raises(relayq.Error, match="'data', which cannot be read"):
        from_onnx(path)
    path.with_name("data").write_bytes(moved.read_bytes()[:10])
    with pytest.raises(relayq.Error, match="truncated"):
        from_onnx(path)
    for location in ("../data", str(moved)):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(relayq.Error, match="outside the model's folder"):
            from_onnx(path)


def test_a_download_cache_may_link_the_model_and_its_data(tmp_path):
    stored = save_external(tmp_path / "blobs")
    for name in ("model.onnx", "data"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(stored.with_name(name))
    np.testing.assert_array_equal(from_onnx(tmp_path / "snapshot/model.onnx")[1]["b"], BIAS)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("y = Neg(missing)", "nothing in the model gives 'missing'"),
        ("a = Neg(y)  y = Neg(a)", "cycle"),
        ("y = Neg(x)  y = Abs(x)", "two nodes write the tensor 'y'"),
        ("[sum] y = Add(x, w)", "Add node 'sum'.*2 and 3 do not broadcast"),
        ("y = Add(x)", "Add node 'y'"),
        ("y = Relu<unheard_of = 1>(x)", "unheard_of"),
        ("y = Cast<to = 8>(x)", "string is not supported"),
        (
            "a = Foo(x)  b = my.Bar(a)  c = Foo(b)  y = StringNormalizer(c)",
            r"Foo \(2x\), Str.*my\.Bar",
        ),
    ],
)
def test_a_graph_that_cannot_run_says_why(lines, message):
    with pytest.raises(relayq.Error, match=message):
        from_onnx(parse_onnx(f"g (float[2] x) => (float[2] y) {{ {lines} }}", w=BIAS))


def test_an_unknown_operator_that_no_output_needs_is_ignored():
    model = parse_onnx("g (float[2] x) => (float[2] y) { unused = my.Bar(x)  y = Neg(x) }")
    assert op_names(from_onnx(model)[0]) == {"var", "negative"}


def test_weights_stored_as_bfloat16_are_read_as_float32():
    model = parse_onnx("g (float[1, 2] x) => (float[] y) { w = Cast<to = 1>(b)  y = MatMul(x, w) }")
    weight = onnx.helper.make_tensor("b", onnx.TensorProto.BFLOAT16, (2, 1), [1.5, -(2.0**40)])
    model.graph.initializer.append(weight)
    assert_matches_onnxruntime(model, {"x": np.float32([[3, 2.0**-40]])})


def test_an_attribute_that_has_lost_its_type_is_refused():
    model = parse_onnx("g (float[2] x) => (float[] y) { y = LeakyRelu<alpha = 0.5>(x) }")
    model.graph.node[0].attribute[0].ClearField("type")
    with pytest.raises(relayq.Error, match="LeakyRelu node 'y': its attribute 'alpha' has no type"):
        from_onnx(model)
