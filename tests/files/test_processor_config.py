"""A preprocessor_config.json says how pictures become a model's input."""

import json

import numpy as np
import pytest
from PIL import Image

import relayq
from relayq import data
from relayq.data.processor_config import config_beside
from support.files import noise, taking, write_picture

PIXELS = noise(12, 24, 3)
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.3])
NORMALIZED = {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
FREE = ("n", "h", "w", 3)


def read(folder, config, shape=FREE, **options):
    (path := folder / "preprocessor_config.json").write_text(json.dumps(config))
    picture = write_picture(folder / "a.png", PIXELS)
    [batch] = data.load(picture, taking(x=shape), preprocessor_config=path, **options)
    return batch["x"][0]


def resized(height, width, how=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(PIXELS).resize((width, height), how))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (NORMALIZED, (PIXELS / 255 - MEAN) / STD),
        ({**NORMALIZED, "do_normalize": False}, PIXELS / 255),
        ({**NORMALIZED, "do_rescale": False}, (PIXELS - MEAN) / STD),
        ({"rescale_factor": 1 / 127.5, "rescale_offset": True}, PIXELS / 127.5 - 1),
        ({**NORMALIZED, "include_top": True}, (PIXELS / 255 - MEAN) / STD / STD),
        ({"do_flip_channel_order": True}, PIXELS[..., ::-1] / 255),
    ],
)
def test_values(tmp_path, config, expected):
    np.testing.assert_allclose(read(tmp_path, config), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "shape", "expected"),
    [
        ({"size": 6}, FREE, resized(6, 6)),
        ({"size": 6}, (1, 8, 8, 3), resized(8, 8)),
        ({"size": 6, "do_resize": False}, FREE, PIXELS),
        ({"size": {"height": 5, "width": 7}, "resample": 3}, FREE, resized(5, 7, 3)),
        ({"size": {"shortest_edge": 6}}, FREE, resized(6, 12)),
        ({"size": {"shortest_edge": 6, "longest_edge": 8}}, FREE, resized(4, 8)),
        ({"size": 6, "do_center_crop": True, "crop_size": 4}, FREE, resized(6, 12)[1:5, 4:8]),
        ({"size": 6, "crop_pct": 0.75}, FREE, resized(8, 16)[1:7, 5:11]),
    ],
)
def test_sizes(tmp_path, config, shape, expected):
    np.testing.assert_array_equal(read(tmp_path, {"do_rescale": False, **config}, shape), expected)


def test_options_come_before_the_file(tmp_path):
    config = {"do_rescale": False, "size": 6}
    np.testing.assert_array_equal(read(tmp_path, config, resize=(3, 4)), resized(3, 4))
    np.testing.assert_allclose(read(tmp_path, config, image_mode="0to1"), PIXELS / 255, atol=1e-7)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "not a JSON object"),
        ({"do_normalize": True, "sampling_rate": 16000}, "does not say how to scale"),
        ({"do_normalize": True, "do_rescale": True}, "lacks 'image_mean'"),
        ({**NORMALIZED, "do_thumbnail": True}, "no do_thumbnail"),
        ({**NORMALIZED, "size": {"longest_edge": 8}}, "lacks 'height'"),
        ({**NORMALIZED, "size": "large"}, "number of pixels"),
        ({**NORMALIZED, "rescale_factor": 0}, "not positive"),
        ({**NORMALIZED, "image_std": [1, 2]}, "each of its 3 channel"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(tmp_path, config, message):
    with pytest.raises(relayq.Error, match=rf"preprocessor_config\.json.*{message}"):
        read(tmp_path, config)


def test_the_file_is_beside_the_model_or_above_its_onnx_folder(tmp_path):
    (config := tmp_path / "preprocessor_config.json").touch()
    assert config_beside(tmp_path / "a.onnx") == config
    assert config_beside(tmp_path / "onnx" / "a.onnx") == config
    assert config_beside(tmp_path / "another" / "a.onnx") is None
