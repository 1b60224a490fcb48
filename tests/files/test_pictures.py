"""Pictures as people have them give the same inputs as clean ones."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import relayq
from relayq import data
from support.files import noise, taking, write_picture

COLOUR = noise(6, 8, 3)
GREY = COLOUR[..., 0]


def read(path, shape=(1, 3, 6, 8), **options):
    options = options if "mean" in options else {"image_mode": "0to255", **options}
    [batch] = data.load(path, taking(x=shape), **options)
    assert batch["x"].dtype == np.float32
    return batch["x"]


def nchw(pixels):
    return np.atleast_3d(pixels).transpose(2, 0, 1)[None]


def palette_image():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(COLOUR.tobytes())
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("a.PNG", COLOUR, {}),
        ("a.bmp", COLOUR, {}),
        ("a.ppm", COLOUR, {}),
        ("a.webp", COLOUR, {"lossless": True}),
        ("really a png.jpg", COLOUR, {"format": "PNG"}),
        ("palette.png", palette_image(), {}),
        ("palette with alpha.png", palette_image(), {"transparency": bytes(range(48))}),
        ("alpha.png", np.dstack([COLOUR, noise(6, 8, seed=1)]), {}),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), {}),
        ("right.png", np.rot90(COLOUR), turned(6)),
        ("left.tiff", np.rot90(COLOUR, -1), turned(8)),
        ("mirrored.png", COLOUR[:, ::-1], turned(2)),
    ],
)
def test_every_form_of_a_colour_picture(tmp_path, name, image, options):
    path = write_picture(tmp_path / name, image, **options)
    np.testing.assert_array_equal(read(path), nchw(COLOUR))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", GREY),
        ("as colour.png", np.dstack([GREY] * 3)),
        ("with alpha.png", np.dstack([GREY, np.full_like(GREY, 255)])),
        ("deep.png", GREY.astype(np.uint16) * 257),
        ("deep.tif", GREY.astype(np.uint16) * 257),
        ("deep.pgm", GREY.astype(np.uint16) * 257),
    ],
)
def test_every_form_of_a_grey_picture(tmp_path, name, image, channels):
    found = read(write_picture(tmp_path / name, image), (1, channels, 6, 8))
    np.testing.assert_array_equal(found, nchw(np.dstack([GREY] * channels)))


def png(width, height, depth, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def test_colour_of_16_bits(tmp_path):
    (tmp_path / "a.png").write_bytes(png(8, 6, 16, (COLOUR.astype(int) * 257).astype(">u2")))
    np.testing.assert_array_equal(read(tmp_path / "a.png"), nchw(COLOUR))


def grey_tiff(path, row, width, tags):
    tags = dict(sorted({256: width, 257: 1, 259: 1, 273: 8, 279: len(row), **tags}.items()))
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + len(row))
    path.write_bytes(start + row + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize(
    ("bits", "zero_is_black", "row", "expected"),
    [
        (12, 1, "000800ffffff", [0, 128, 255, 255]),
        (16, 1, "0000ffff", [0, 255]),
        (16, 0, "0000ffff", [255, 0]),
        (8, 0, "00ff", [255, 0]),
        (4, 1, "0f00", [0, 255]),
    ],
)
def test_the_white_of_a_grey_tiff(tmp_path, bits, zero_is_black, row, expected):
    tags = {258: bits, 262: zero_is_black}
    path = grey_tiff(tmp_path / "a.tif", bytes.fromhex(row), len(expected), tags)
    assert data.read_picture(path).ravel().tolist() == expected


def test_a_signed_tiff_is_refused(tmp_path):
    with pytest.raises(relayq.Error, match="not unsigned"):
        data.read_picture(grey_tiff(tmp_path / "a.tif", b"\x80\x7f", 2, {258: 8, 262: 1, 339: 2}))


def test_a_rotated_cmyk_jpeg(tmp_path):
    halves = np.repeat(np.array([[[200, 30, 30], [20, 40, 220]]], np.uint8), 16, 1).repeat(16, 0)
    image = Image.fromarray(np.rot90(halves)).convert("CMYK")
    path = write_picture(tmp_path / "a.JPG", image, quality=100, **turned(6))
    np.testing.assert_allclose(read(path, (1, 3, "h", "w")), nchw(halves), atol=2)


@pytest.fixture
def picture(tmp_path):
    return write_picture(tmp_path / "a.png", COLOUR)


MEAN, STDDEV = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGENET = (COLOUR / 255 - MEAN) / STDDEV


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"image_mode": "0to1"}, COLOUR / 255),
        ({"image_mode": "neg1to1"}, COLOUR / 127.5 - 1),
        ({"image_mode": "neg128to127"}, COLOUR - 128.0),
        ({"mean": 127, "stddev": 128}, (COLOUR - 127.0) / 128),
        ({"image_channel_order": "bgr", "mean": (2, 3, 4)}, COLOUR[..., ::-1] - [2.0, 3, 4]),
        ({"image_mode": "0to1", "mean": MEAN, "stddev": STDDEV}, IMAGENET),  # torchvision
        ({"image_mode": "0to1", "mean": MEAN * 255, "stddev": STDDEV}, IMAGENET),  # Glow
        ({"mean": MEAN * 255, "stddev": STDDEV * 255}, IMAGENET),  # Relay's tutorial
    ],
)
def test_values(picture, options, expected):
    np.testing.assert_allclose(read(picture, **options), nchw(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("n", 6, 8, 3), COLOUR[None]),
        (("n", 3, "h", "w"), nchw(COLOUR)),
        (("n", "c", 6, 8), nchw(COLOUR)),
        ((3, 6, 8), nchw(COLOUR)[0]),
        (("h", "w", 3), COLOUR),
        ((1, 4, 6, 8), nchw(np.dstack([COLOUR, np.full_like(GREY, 255)]))),
    ],
)
def test_the_layout_follows_the_input(picture, shape, expected):
    np.testing.assert_array_equal(read(picture, shape), expected)
    assert read(picture, shape).shape == expected.shape


@pytest.mark.parametrize("shape", [(1, 36), (1, 6, 6), (1, 6, 6, 1)])
def test_grey_inputs_of_other_ranks(tmp_path, shape):
    path = write_picture(tmp_path / "a.png", GREY[:, :6])
    np.testing.assert_array_equal(read(path, shape), GREY[:, :6].reshape(shape))


def test_an_input_of_bytes_gets_bytes(picture):
    for dtype, expected in {"uint8": COLOUR, "int8": COLOUR - 128.0}.items():
        mod = relayq.IRModule.from_expr(relayq.var("x", shape=(1, 6, 8, 3), dtype=dtype))
        [batch] = data.load(picture, mod)
        np.testing.assert_array_equal(batch["x"], expected[None])
        with pytest.raises(relayq.Error, match=f"values that {dtype} lacks"):
            list(data.load(picture, mod, image_mode="0to1"))


def resized(height, width):
    return np.asarray(Image.fromarray(COLOUR).resize((width, height), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((1, 3, 10, 10), {}, resized(10, 10)),
        ((1, 3, 12, "w"), {}, resized(12, 16)),
        ((1, 3, 10, 10), {"resize": 12}, resized(12, 16)[1:11, 3:13]),
        ((1, 3, "h", "w"), {"resize": (5, 7)}, resized(5, 7)),
        ((1, 3, "h", "w"), {"crop": (2, 6)}, COLOUR[2:4, 1:7]),
    ],
)
def test_sizes(picture, shape, options, expected):
    np.testing.assert_array_equal(read(picture, shape, **options), nchw(expected))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 3, 6, 8), {"mean": MEAN}, "add image mode 0to1"),
        ((1, 3, 6, 8), {"mean": 0.5, "image_mode": "neg1to1"}, "use image mode 0to1, not neg1to1"),
        ((1, 3, 6, 8), {"image_mode": None}, "usual choices are --image-mode 0to1 --mean 0.485"),
        ((1, 3, 6, 8), {"image_mode": None, "resize": 8}, "usual choices"),
        ((1, 3, 6, 8), {"mean": 0, "stddev": 0.5}, "usual choices"),
        ((1, 3, 6, 8), {"mean": (1, 2)}, "each of its 3 channel"),
        ((1, 3, 6, 8), {"stddev": 0}, "must be positive"),
        ((1, 3, 6, 8), {"image_mode": "0-1"}, "one of 0to255"),
        ((1, 3, 6, 8), {"image_layout": "NHWC"}, "1, 3 or 4 channels in NHWC"),
        ((1, 3, 6, 8), {"crop": 4}, "not its size, 6x8"),
        ((1, 3, 6, 8), {"resize": 3}, r"a\.png.*too few for a crop"),
        ((1, 3, 6, 8), {"resize": 10**6}, "beyond the limit"),
        ((1, 3, 6, 8), {"resize": -1}, "number of pixels"),
        ((1, 3, 6, 8), {"std": 2}, "did you mean 'stddev'"),
        (("n", "a", "b", "c"), {}, "give the image layout"),
        ((1, 10), {}, "not that of pictures"),
    ],
)
def test_bad_options(picture, shape, options, message):
    with pytest.raises(relayq.Error, match=message):
        read(picture, shape, **options)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 6\n", "none of PNG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (png(8, 6, 8, COLOUR)[:-60], "truncated"),
        (png(12_000, 12_000, 8, COLOUR), "limit"),
        (png(10**6, 10**6, 8, COLOUR), "limit"),
    ],
    ids=["empty", "postscript", "pointer", "truncated", "large", "enormous"],
)
def test_an_unreadable_picture_is_named(tmp_path, contents, message):
    (tmp_path / "bad.png").write_bytes(contents)
    with pytest.raises(relayq.Error, match=rf"bad\.png.*{message}"):
        read(tmp_path)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_pixels_with_no_known_white_are_refused(tmp_path, dtype):
    with pytest.raises(relayq.Error, match="8 or 16 bits"):
        read(write_picture(tmp_path / "a.tif", GREY.astype(dtype)))
