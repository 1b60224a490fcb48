"""Whole files: their ends, what is refused, and the commands."""

import contextlib
import copy
import re

import numpy as np
import pytest

import relayq
from relayq.cli import main
from relayq.frontend import from_tflite
from support import REPOSITORY
from support.bundles import Built, float_instructions
from support.tflite import Net, by_litert, flatbuffers, options, schema


def classifier():
    net, strides = Net(), {"strideH": 1, "strideW": 1}
    told = options("Conv2D", fusedActivationFunction=1, **strides)
    x = net("CONV_2D", net.input(1, 9, 8, 3), net.normal(8, 3, 3, 3), net.normal(8), options=told)
    told = options("DepthwiseConv2D", depthMultiplier=1, **strides)
    y = net("DEPTHWISE_CONV_2D", x, net.normal(1, 3, 3, 8), net.normal(8), options=told)
    x = net("MEAN", net("ADD", x, y), [1, 2], options=options("Reducer"))
    x = net("FULLY_CONNECTED", x, net.normal(5, 8, scale=0.05), net.normal(5))
    net("SOFTMAX", x, options=options("Softmax", beta=1))
    return net


def test_the_ends_keep_their_names_types_and_scales():
    model = relayq.build(*from_tflite(classifier().file("int8")), target="reference")
    (x,), (y,) = model.inputs, model.outputs
    assert (x.name, x.dtype, x.shape) == ("t0", "int8", (1, 9, 8, 3))
    assert (y.dtype, y.scale, y.zero_point) == ("int8", 1 / 256, -128)


def test_a_float_file_is_quantized_at_another_batch_size():
    net = classifier()
    mod, params = from_tflite(net.file(), {"t0": ("n", 9, 8, 3)})
    images = net.normal(24, 9, 8, 3)
    ours = relayq.build(relayq.quantize(mod, params, [images]), target="reference")(images[:1])
    np.testing.assert_allclose(ours, *by_litert(net.file(), [images[:1]]), atol=0.01)


def test_an_int8_file_runs_on_a_core_with_no_float(tmp_path):
    net = classifier()
    data = net.file("int8")
    built = Built(from_tflite(data)[0], tmp_path, target="cortex-m4", float_abi="soft")
    (ours,), (theirs,) = built(net.feed("int8")), by_litert(data, net.feed("int8"))
    assert np.abs(ours.astype(int) - theirs).max() <= 2
    assert not float_instructions(built.bundle)


def test_the_commands_read_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = classifier()
    (tmp_path / "net.TFLite").write_bytes(data := net.file())
    np.save("x.npy", *net.feed("float32"))
    assert (
        main(["run", "net.TFLite", "--data", "x.npy", "--target", "reference", "-o", "y.npy"]) == 0
    )
    np.testing.assert_allclose(np.load("y.npy"), *by_litert(data, net.feed("float32")), atol=1e-6)


def test_every_unsupported_operator_is_named():
    net = Net()
    net("Detect", net("SVDF", net("SVDF", net.input(2))))
    with pytest.raises(relayq.Error, match=r"SVDF \(2x\), the custom 'Detect' \(1x\)"):
        from_tflite(net.written("float32"))


def test_those_in_a_loops_body_are_counted_too():
    net = Net()
    net(
        "SVDF",
        net(
            "WHILE",
            net.input(2),
            options=options("While", condSubgraphIndex=1, bodySubgraphIndex=2),
        ),
    )
    model = schema.ModelT.InitFromPackedBuf(net.written("float32"))
    inner = copy.copy(model.subgraphs[0])
    inner.operators = inner.operators[1:]
    model.subgraphs += [inner, inner]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    with pytest.raises(relayq.Error, match=r"SVDF \(3x\), WHILE \(1x\)"):
        from_tflite(bytes(builder.Output()))


@pytest.mark.parametrize("form", ["float32", "int8"])
def test_a_damaged_file_is_an_error_or_another_model(form):
    data, rng = classifier().file(form), np.random.default_rng(0)
    for length in 0, 7, 8, 100, len(data) // 2:
        with pytest.raises(relayq.Error, match="damaged"):
            from_tflite(data[:length])
    for _ in range(150):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.integers(8, len(data), 3)] = rng.choice([0, 1, 2, 127, 128, 255], 3)
        with contextlib.suppress(relayq.Error):
            from_tflite(changed.tobytes())


def test_variables_become_the_state_of_a_stream():
    net = Net()
    x, handle = net.input(1, 2), net.variable("total")
    net.values[before := net("READ_VARIABLE", handle)] = net.values[x]
    net("ASSIGN_VARIABLE", handle, total := net("ADD", before, x), count=0)
    net("NEG", total)
    stream = relayq.build(*from_tflite(net.written("float32")), target="reference").stream()
    assert [stream(np.float32([[n, 1]])).tolist() for n in (1, 2)] == [[[-1, -1]], [[-3, -2]]]


def test_the_manual_lists_every_operator():
    from relayq.frontend.tflite.importer import CONVERTERS  # noqa: PLC0415 - it needs the extra

    page = (REPOSITORY / "docs/tflite.md").read_text("utf-8")
    rows = "".join(re.findall(r"(?m)^\|.*", page.partition("## Operators")[2]))
    listed = set(re.findall(r"`(\w+)`", rows))
    others = {"DENSIFY", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"}
    assert listed == others | {kind.split()[-1].strip("'") for kind in CONVERTERS}
