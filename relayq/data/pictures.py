"""Decoding pictures, and bringing them to a size."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from relayq.errors import Error
from relayq.host.files import PathLike, open_input, quoted
from relayq.ir import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # height, width

MAX_PIXELS = 2**27
# Pillow knows more formats, some of which it decodes by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_GREY, _BILINEAR = 114, 2
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT, _WHITE_IS_ZERO = 258, 262, 339, 0  # of TIFF


def decode(path: PathLike) -> Array:
    """A picture as it is meant to be seen: upright uint8 of shape (height, width, 1, 3 or 4)."""
    from PIL import Image, ImageOps, UnidentifiedImageError  # noqa: PLC0415 - slow to load

    with open_input(path, "the picture") as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd metadata, and sizes that are checked here
        try:
            Image.init()
            image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
            _require_few_pixels((image.height, image.width))
            tags = getattr(image, "tag_v2", {})
            is_unsigned = set(tags.get(_SAMPLE_FORMAT, ())) <= {1}
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF") or not is_unsigned:
                raise Error("its pixels are not unsigned integers of 8 or 16 bits")
            return _pixels(ImageOps.exif_transpose(image), dict(tags))
        except UnidentifiedImageError:
            reason = f"it is damaged, or is none of {', '.join(_FORMATS)}"
        except Exception as problem:  # decoders raise every kind, down to SyntaxError
            reason = str(problem).rstrip(".")
    raise Error(f"cannot read the picture {quoted(path)}: {reason}; replace or remove it")


def _pixels(image: Image, tags: Mapping[int, Any]) -> Array:
    if image.mode.startswith("I"):  # deep grey, which Pillow gives as a TIFF stores it
        bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
        # The high byte, which is what Pillow keeps of 16-bit colour.
        high: Array = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
        return (~high if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else high)[..., None]
    channels = 4 if image.has_transparency_data else 1 if image.mode in ("1", "L") else 3
    return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))


def fit(
    pixels: Array, channels: int, resize: Size | None, crop: Size | None, resample: int
) -> Array:
    """Convert the colours, resize with Pillow's filter of that number, then keep the centre."""
    from PIL import Image  # noqa: PLC0415

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image = image.convert(_MODES[channels])
    if resize is not None:
        _require_few_pixels(resize)
        image = image.resize(resize[::-1], Image.Resampling(resample))
    height, width = crop or (image.height, image.width)
    if height > image.height or width > image.width:
        raise Error(
            f"{image.height}x{image.width} pixels are too few for a crop of {height}x{width}; "
            "resize to at least that"
        )
    top, left = round((image.height - height) / 2), round((image.width - width) / 2)
    return np.atleast_3d(np.asarray(image))[top : top + height, left : left + width]


def letterbox(pixels: Array, channels: int, box: Size, is_centred: bool) -> Array:
    """The whole picture in its own proportions, on the grey that detectors are trained with."""
    _require_few_pixels(box)
    sides = np.array(pixels.shape[:2])
    height, width = np.rint(sides * (box / sides).min()).astype(int).clip(1).tolist()
    top, left = ((box[0] - height) // 2, (box[1] - width) // 2) if is_centred else (0, 0)
    canvas = np.full((*box, channels), (_GREY, _GREY, _GREY, 255)[:channels], np.uint8)
    inside = fit(pixels, channels, (height, width), None, _BILINEAR)
    canvas[top : top + height, left : left + width] = inside
    return canvas


def _require_few_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Error(f"{size[0]}x{size[1]} is beyond the limit of {MAX_PIXELS:,} pixels")
