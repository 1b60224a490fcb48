"""Modules that remember how their pictures were prepared, or that prepare them themselves."""

import re

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.cli import main
from relayq.ops import qnn
from support.files import noise, taking, write_picture
from support.onnx_models import normal, parse_onnx

IMAGENET = {"image_mode": "0to1", "mean": [0.485, 0.456, 0.406], "stddev": [0.229, 0.224, 0.225]}
MODEL = parse_onnx(
    """g (float[n, 3, 8, 8] x) => (float[n, 4, 8, 8] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        b = Relu(a)
        y = Conv(b, w2)
    }""",
    w1=normal(8, 3, 3, 3) / 4,
    w2=normal(4, 8, 1, 1),
)


@pytest.fixture
def folder(tmp_path):
    for seed in range(12):
        write_picture(tmp_path / "pictures" / f"{seed}.png", noise(12, 10, 3, seed=seed))
    return tmp_path / "pictures"


def first(dataset):
    (x,) = next(iter(dataset)).values()
    return x


def quantized(folder, preparation, **options):
    mod, params = relayq.frontend.from_onnx(MODEL)
    dataset = relayq.data.load(folder, mod, params, **preparation)
    relayq.save(relayq.quantize(mod, params, dataset, **options), folder.parent / "model.rq")
    return relayq.load(folder.parent / "model.rq"), dataset


def test_a_saved_module_prepares_pictures_as_its_calibration_did(folder):
    told = IMAGENET | {"image_channel_order": "BGR", "resize": 9}
    qmod, dataset = quantized(folder, told)
    np.testing.assert_array_equal(first(relayq.data.load(folder, qmod)), first(dataset))
    # A new range replaces the mean and the deviation too, and leaves the rest.
    other = relayq.data.load(
        folder, taking(x=(1, 3, 8, 8)), **told | {"mean": None, "stddev": None}
    )
    np.testing.assert_array_equal(
        first(relayq.data.load(folder, qmod, image_mode="0to1")), first(other)
    )
    np.save(folder.parent / "ready.npy", ready := normal(1, 3, 8, 8))
    np.testing.assert_array_equal(first(relayq.data.load(folder.parent / "ready.npy", qmod)), ready)


@pytest.mark.parametrize("target", ["cpu", "cortex-m4"])
@pytest.mark.parametrize(
    ("preparation", "is_alike"),
    [
        ({"image_mode": "0to1"}, True),
        ({"image_mode": "neg1to1", "image_channel_order": "BGR", "letterbox": True}, True),
        (IMAGENET | {"image_channel_order": "BGR"}, False),
    ],
)
def test_a_folded_module_takes_pixels(preparation, is_alike, target, folder):
    qmod, dataset = quantized(folder, preparation, fold_preprocessing=True, target=target)
    pixels, floats = relayq.data.load(folder, qmod), relayq.frontend.from_onnx(MODEL)
    assert (first(pixels).dtype, first(pixels).shape) == ("uint8", (1, 8, 8, 3))
    ours, theirs = relayq.build(qmod)(first(pixels)), relayq.build(*floats)(first(dataset))
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)
    assert relayq.compare(*floats, qmod, pixels).outputs[0].sqnr_db > 30
    kinds = [node.op for node in qmod.main.nodes]
    before = set(kinds[: kinds.index(qnn.conv)])
    assert qnn.quantize not in before
    assert before.isdisjoint({qnn.requantize, ops.take}) == is_alike
    np.testing.assert_array_equal(
        first(relayq.data.load(folder, qmod, **preparation)), first(pixels)
    )
    with pytest.raises(relayq.Error, match="prepares them itself"):
        relayq.data.load(folder, qmod, image_mode="0to255")


def test_pixels_of_the_right_size_are_not_cropped_again(folder):
    qmod, _ = quantized(folder, {"image_mode": "0to1", "resize": 10}, fold_preprocessing=True)
    np.save(path := folder.parent / "ready.npy", ready := noise(1, 8, 8, 3))
    np.testing.assert_array_equal(first(relayq.data.load(path, qmod)), ready)


def test_folding_needs_pictures():
    with pytest.raises(relayq.Error, match="needs pictures"):
        relayq.quantize(
            *relayq.frontend.from_onnx(MODEL), [normal(2, 3, 8, 8)], fold_preprocessing=True
        )


@pytest.mark.parametrize("flags", [[], ["--fold-preprocessing", "--dump-profile", "p.yaml"]])
def test_the_commands_need_no_flags_repeated(flags, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "m.onnx").write_bytes(MODEL.SerializeToString())
    told = ["--data", "pictures", "--image-mode", "neg1to1", "--letterbox"]
    assert main(["quantize", "m.onnx", "-o", "m.rq", *told, *flags]) == 0
    assert main(["run", "m.rq", "-o", "a.npy", *told]) == 0
    assert main(["run", "m.rq", "-o", "b.npy", *told[:2]]) == 0
    np.testing.assert_array_equal(np.load("a.npy"), np.load("b.npy"))
    assert main(["compare", "m.onnx", "m.rq", *told[:2]]) == 0
    assert main(["export", "m.rq", "-o", "q.onnx"]) == 0
    shape = "1,8,8,3" if flags else "1,3,8,8"
    assert (
        main(
            ["bundle", "m.rq", "-o", "c", "--shape", shape, "--target", "cortex-m55", "--ram", "8K"]
        )
        == 0
    )
    assert "letterbox centre" in capsys.readouterr().out
    offset = re.search(r"X_PIXEL_OFFSET \{(.*)f\}", (folder.parent / "c/model.h").read_text())[1]
    assert float(offset) == (0 if flags else -1)


@pytest.mark.parametrize(("place", "top"), [(True, 2), ("corner", 0)])
def test_a_letterbox_keeps_the_proportions(place, top, tmp_path):
    path = write_picture(tmp_path / "wide.png", np.full((10, 20, 3), 200, np.uint8))
    told = {"image_mode": "0to255", "letterbox": place}
    expected = np.full((1, 3, 8, 8), 114)
    expected[:, :, top : top + 4] = 200
    np.testing.assert_array_equal(
        first(relayq.data.load(path, taking(x=(1, 3, 8, 8)), **told)), expected
    )
    free = taking(x=(1, 3, "h", "w"))
    np.testing.assert_array_equal(first(relayq.data.load(path, free, resize=8, **told)), expected)
    with pytest.raises(relayq.Error, match="letterbox fits the whole picture"):
        relayq.data.load(path, free, **told)
