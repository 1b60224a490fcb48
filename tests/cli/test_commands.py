"""Each command gives what the Python calls give."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import relayq
from support import run_onnxruntime, shared_path, sqnr_db
from support.files import digits_data, noise, quantized_digits, taking, write_picture
from support.onnx_models import parse_onnx
from support.project import run_python
from support.systems import on_linux

PICTURES = "--data digits --image-mode 0to1"
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def quantized(images, **options):
    return relayq.quantize(*relayq.frontend.from_onnx("float.onnx"), images, **options)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--minibatch 4", {}),
        ("--workers 2", {}),
        (
            "--nbit-input 16 --precision nn.conv2d=float32 nn.conv2d=int8",
            {"nbit_input": 16, "precision": {"nn.conv2d": "int8"}},
        ),
        (
            "--calibrate-mode max --no-per-channel --skip nn.dense --nbit-weight 7",
            {"calibrate_mode": "max", "per_channel": False, "skip": "nn.dense", "nbit_weight": 7},
        ),
    ],
)
def test_quantize(cli, digits, flags, options):
    facts = cli.json(f"quantize float.onnx {PICTURES} -o a.rq --dump-graph a.dot {flags}")
    relayq.assert_structural_equal(relayq.load("a.rq").main, quantized(digits, **options).main)
    assert facts["bytes"] == Path("a.rq").stat().st_size
    assert "qnn.conv" in Path("a.dot").read_text()
    assert cli.err == ""


def test_quantize_ends_with_a_verdict(cli, digits):
    text = cli(f"quantize float.onnx {PICTURES} -o a.rq --precision nn.dense=int16")
    qmod = relayq.load("a.rq")
    ((name, estimate),) = relayq.accuracy(qmod).items()
    exact = relayq.build(*relayq.frontend.from_onnx("float.onnx"))(digits)
    assert np.array_equal(exact.argmax(1), relayq.build(qmod)(digits).argmax(1))
    assert text.startswith(f"{name}: an estimated {estimate:.1f} dB")
    assert "100% top-1 agreement on 10 calibration samples" in text
    assert re.search(r"% int8 \(\d+ layers\), [\d.]+% int16", text)
    assert "Largest errors of their own" in text
    assert f"{Path('a.rq').stat().st_size:,} bytes" in text
    assert "PATTERN=KIND" in cli.fails("quantize float.onnx -o a.rq --precision int16", status=2)


def test_quantize_with_no_data_has_no_estimate(cli, digits):
    assert "no estimate" in cli("quantize float.onnx -o a.rq")
    assert all(row.input_scale is None for row in relayq.layers(relayq.load("a.rq")))


def test_profiles_give_the_model_that_the_data_gives(cli, digits):
    cli(f"quantize float.onnx {PICTURES} -o direct.rq --dump-profile all.yaml")
    cli("profile float.onnx --image-mode 0to1 -o low.yaml --data digits/[0-3].png")
    cli("profile float.onnx --image-mode 0to1 --dump-profile high.yaml --data digits/[4-9].png")
    cli("profile float.onnx --load-profile low.yaml high.yaml -o merged.yaml")
    cli("quantize float.onnx --load-profile all.yaml -o loaded.rq")
    cli("quantize float.onnx --load-profile merged.yaml -o merged.rq")
    expected = quantized(digits).with_attrs(pictures=relayq.load("direct.rq").attrs["pictures"])
    for name in "direct.rq", "loaded.rq", "merged.rq":
        relayq.assert_structural_equal(relayq.load(name), expected)


def test_inspect(cli, digits):
    facts, rows = cli.json("inspect int8.rq"), relayq.layers(quantized_digits())
    model = relayq.build(quantized_digits())
    assert [(t["name"], tuple(t["shape"])) for t in facts["inputs"] + facts["outputs"]] == [
        (t.name, t.shape) for t in model.inputs + model.outputs
    ]
    lines = {line.split()[0]: line.split() for line in cli("inspect int8.rq").split("\n") if line}
    for row, shown in zip(rows, facts["layers"], strict=True):
        assert (shown["input_scale"], shown["precision"]) == (row.input_scale, row.precision)
        assert shown["weight_scale"] == row.weight_scale.tolist()
        scale = [f"{row.input_scale:.4g}", str(row.input_zero_point)] if row.input_scale else None
        assert lines[row.name][2:6] == ["int8", f"{row.macs:,}", *(scale or ["at", "run"])]
    assert f"100% float32 ({len(rows)} layers)" in cli("inspect float.onnx")


@pytest.mark.parametrize("skip", [[], ["words"]])
def test_inspect_names_a_large_embedding_that_stays_float(cli, skip):
    table, weight = np.ones((8192, 32), np.float32), np.ones((4, 32), np.float32)
    rows = relayq.take(relayq.const(table), relayq.var("ids", shape=(2,), dtype="int64"), axis=0)
    mod = relayq.IRModule.from_expr(
        relayq.nn.dense(rows.replace(name="words"), relayq.const(weight))
    )
    relayq.save(relayq.quantize(mod, calibrate_mode="global_scale", skip=skip), "text.rq")
    assert ("words: Its table of 1,048,576 bytes" in cli("inspect text.rq")) == bool(skip)


@pytest.mark.parametrize("model", ["float.onnx", "int8.rq"])
@pytest.mark.parametrize("name", ["", "{}="])
def test_shape_fixes_an_input(cli, digits, model, name):
    name = name.format(quantized_digits().main.params[0].name)
    assert cli.json(f"inspect {model} --shape {name}3x1x8x8")["outputs"][0]["shape"] == [3, 10]


@pytest.mark.parametrize("flags", ["", "--minibatch 4", "--target reference --threads 1"])
def test_run(cli, digits, flags):
    Path("labels.txt").write_text("\n".join(WORDS))
    facts = cli.json(f"run int8.rq {PICTURES} --labels labels.txt --top-k 2 -o out.npy {flags}")
    expected = relayq.build(quantized_digits())(digits)
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-4)
    assert [result["sample"] for result in facts["results"]] == [
        str(Path(f"digits/{i}.png")) for i in range(10)
    ]
    tops = [result["top"] for result in facts["results"]]
    assert [[entry["index"] for entry in top] for top in tops] == (-expected).argsort()[
        :, :2
    ].tolist()
    assert [top[0]["label"] for top in tops] == [WORDS[i] for i in digits_data()["labels"][:10]]


def test_run_with_softmax_and_a_background_class(cli):
    relayq.save(taking(x=(1, 3)), "a.rq")
    np.save("x.npy", np.log([3.0, 1, 6]) / 2)
    Path("labels.txt").write_text("cat\ndog")
    assert "--label-offset=1" in cli.fails("run a.rq --data x.npy --labels labels.txt")
    lines = cli("run a.rq --data x.npy --labels labels.txt --label-offset 1 --softmax").splitlines()
    expected = [["x.npy"], ["2", "0.6000", "dog"], ["0", "0.3000"], ["1", "0.1000", "cat"]]
    assert [line.split() for line in lines] == expected


def test_run_with_several_inputs_and_a_fixed_batch(cli):
    text = "g (float[4, 2] a, float[4, 2] b) => (file, other) { file = Sub(a, b) other = Neg(a) }"
    Path("a.onnx").write_bytes(parse_onnx(text).SerializeToString())
    a, b = noise(2, 7, 2).astype(np.float64)
    np.save("a=1.npy", a[:5])
    np.save("a=2.npy", a[5:])
    np.save("b.npy", b)
    cli("run a.onnx --data b=b.npy --data a=a=1.npy a=2.npy -o out.npz")
    outputs = np.load("out.npz")
    np.testing.assert_array_equal(outputs["file"], a - b)
    np.testing.assert_array_equal(outputs["other"], -a)


def test_run_keeps_outputs_of_different_shapes_apart(cli, tmp_path):
    relayq.save(taking(x=("n", 1, "h", "w")), "a.rq")
    for index, width in enumerate([4, 5]):
        write_picture(tmp_path / f"{index}.png", noise(3, width))
    assert "output0: float32[1, 1, 3, 5], " in cli(
        "run a.rq --data *.png --image-mode 0to255 -o out.npz"
    )
    np.testing.assert_array_equal(np.load("out.npz")["output0/1"][0, 0], 2.0 * noise(3, 5))


def test_run_does_not_split_a_sequence(cli):
    text = "g (float[t, 2] x) => (y) { y = CumSum(x, axis) }"
    Path("a.onnx").write_bytes(parse_onnx(text, axis=0).SerializeToString())
    np.save("x.npy", np.ones((3, 2)))
    cli("run a.onnx --data x.npy -o y.npy")
    assert np.load("y.npy").tolist() == [[1, 1], [2, 2], [3, 3]]


def test_the_outputs_of_one_half_are_the_data_of_the_other(cli, digits):
    qmod = quantized_digits()
    name = next(node.name for node in qmod.main.nodes if node.op.name == "nn.max_pool")
    cli(f"export int8.rq -o tail.rq --cut-inputs {name}")
    cli(f"run int8.rq {PICTURES} -o middle.npz --cut-outputs {name}")
    cli("run tail.rq --data middle.npz -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), relayq.build(qmod)(digits))
    [crossing] = cli.json("inspect tail.rq")["inputs"]
    reader = relayq.layers(relayq.load("tail.rq"))[0]
    assert (crossing["dtype"], crossing["scale"]) == ("uint8", pytest.approx(reader.input_scale))


@pytest.mark.parametrize("shape", ["2,3", "middle=2,3"])
@on_linux
def test_the_part_between_two_cuts_is_bundled(cli, shape):
    text = """g (float[n, 3] x) => (best) {
        middle, order = TopK(x, k)
        scores = Relu(middle)
        best = NonZero(scores)
    }"""
    Path("a.onnx").write_bytes(parse_onnx(text, k=[3]).SerializeToString())
    cuts = "--cut-inputs middle --cut-outputs scores"
    facts = cli.json(f"bundle a.onnx -o out {cuts} --shape {shape}")
    ends = [(end["name"], end["shape"]) for end in facts["inputs"] + facts["outputs"]]
    assert ends == [("middle", [2, 3]), ("scores", [2, 3])]


def test_run_takes_neither_a_signal_nor_one_score_for_classes(cli):
    relayq.save(taking(x=(1, 1, "samples")), "a.rq")
    np.save("sound.npy", np.float32([[[1, -2, 3]]]))
    np.save("score.npy", np.float32([[[4]]]))
    lines = cli("run a.rq --data sound.npy score.npy").splitlines()
    assert lines[1::2] == ["  output0: float32[1, 1, 3], -4 to 6", "  output0: float32[1, 1, 1], 8"]
    assert cli("run a.rq --data sound.npy --top-k 1").split() == ["sound.npy", "2", "6.0000"]


def test_export(cli, digits):
    for name in "a.txt", "a.DOT", "a.rq", "a.onnx":
        cli(f"export int8.rq -o {name}")
    relayq.assert_structural_equal(relayq.parse(Path("a.txt").read_text()), quantized_digits())
    assert Path("a.rq").read_bytes() == Path("int8.rq").read_bytes()
    assert Path("a.DOT").read_text().startswith("digraph")
    model = relayq.build(quantized_digits())
    [theirs] = run_onnxruntime("a.onnx", {model.inputs[0].name: digits}).values()
    assert sqnr_db(model(digits), theirs) > 30


@pytest.mark.parametrize("flags", ["", PICTURES])
def test_bench(cli, digits, flags):
    facts = cli.json(f"bench int8.rq --runs 3 --minibatch 2 --threads 1 {flags}")
    assert (facts["runs"], list(facts["shapes"].values())) == (3, [[2, 1, 8, 8]])
    macs = sum(row.macs for row in relayq.layers(quantized_digits()))
    assert sum(step["macs"] for step in facts["steps"]) == 2 * macs
    assert re.search(r"GOP/s(.|\n)*median [\d.]+ ms", cli(f"bench int8.rq --runs 1 {flags}"))


def test_mnist_from_ten_pictures_at_a_fixed_batch_of_one(cli, tmp_path):
    source, data = (
        shared_path("models/onnx/mnist-8.onnx"),
        shared_path("data/samples/mnist_1000.npz"),
    )
    images, labels = np.load(data)["images"], np.load(data)["labels"]
    for digit in range(10):
        write_picture(tmp_path / "digits" / f"{digit}.png", images[labels == digit][0])
    cli(f"quantize {PICTURES} -o mnist.rq", source)
    results = cli.json("run mnist.rq --image-mode 0to1 --data", data)["results"]
    assert np.mean([result["top"][0]["index"] for result in results] == labels) > 0.98


@pytest.mark.parametrize("pattern", ["det2-symbol.json", "det2-*.params"])
def test_either_file_of_an_mxnet_model(cli, pattern):
    for file in shared_path("models/mxnet").glob("det2-*"):
        shutil.copy(file, ".")
    stored = np.load(shared_path("models/expected/det2.npz"))
    np.save("x.npy", stored["in:data"])
    shape = ",".join(map(str, stored["in:data"].shape))
    cli(f"run --data x.npy -o y.npz --shape {shape}", *Path().glob(pattern))
    expected = [stored[key] for key in stored if key.startswith("out:")]
    for want, found in zip(expected, np.load("y.npz").values(), strict=True):
        np.testing.assert_allclose(found, want, atol=1e-4)


@pytest.mark.slow
def test_a_pytorch_program(cli, digits):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 10)
    network = torch.nn.Sequential(*layers).eval()
    torch.export.save(torch.export.export(network, (torch.zeros(4, 1, 8, 8),)), "a.pt2")
    cli(f"quantize a.pt2 {PICTURES} -o a.rq")
    cli(f"run a.rq {PICTURES} -o out.npy")
    assert sqnr_db(network(torch.from_numpy(digits)).detach().numpy(), np.load("out.npy")) > 30


def test_the_module_is_the_command():
    assert "quantize" in run_python("-m", "relayq", "--help")
