"""A trained detector that static uint8 ruins keeps the default goal on pictures it has not seen."""

import numpy as np
import pytest
from PIL import Image

import relayq
from benchmarks.scores import percent_in_int8
from support import shared_path, sqnr_db


def pixels(path):
    with Image.open(path) as image:
        bgr = np.asarray(image.convert("RGB").resize((352, 352)), np.float32)[..., ::-1]
    return np.ascontiguousarray(bgr.transpose(2, 0, 1)[None]) / np.float32(255)


@pytest.mark.slow
def test_fastestdet():
    mod, params = relayq.frontend.from_onnx(shared_path("models/onnx/fastestdet.onnx"))
    files = sorted(shared_path("data/imagenet-500").glob("*.jpg"))
    qmod = relayq.quantize(mod, params, map(pixels, files[::7][:64]))
    models = relayq.build(mod, params), relayq.build(qmod)
    reached = sqnr_db(*([model(pixels(path)) for path in files[3::7]] for model in models))
    (estimate,) = relayq.accuracy(qmod).values()
    assert reached > 25 and estimate < reached + 3
    assert percent_in_int8(relayq.layers(qmod)) > 90
