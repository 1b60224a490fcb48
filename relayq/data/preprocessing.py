"""From pixels to a model's input: what the user says, completed by what the input's type says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from relayq.data import pictures
from relayq.data.pictures import Size
from relayq.errors import Error
from relayq.ir import Array, TensorType, dims
from relayq.passes.quantization.preparations import CAMERA, Preparation

# The values that black and white become.
IMAGE_MODES = {"0to255": (0, 255), "0to1": (0, 1), "neg1to1": (-1, 1), "neg128to127": (-128, 127)}
IMAGE_LAYOUTS = ("NCHW", "NHWC")
CHANNEL_ORDERS = ("RGB", "BGR")
LETTERBOXES = ("centre", "corner")
_CHANNELS = (1, 3, 4)
# Each group is given as a whole, or remembered as a whole.
_VALUES = ("image_mode", "mean", "stddev")
_GEOMETRY = ("resize", "crop", "letterbox", "longest", "resample")
_NO_RANGE = (
    "the model does not say which values black and white have. The usual choices are "
    "--image-mode 0to1 --mean 0.485,0.456,0.406 --stddev 0.229,0.224,0.225 (torchvision, timm); "
    "--image-mode 0to1 (Ultralytics' YOLO, digits); --image-mode neg1to1 (ViT, TensorFlow's "
    "MobileNet); and --image-mode 0to255 (a model that scales them itself). Give one, in Python as "
    "image_mode, mean and stddev, or put the model's preprocessor_config.json beside it"
)


@dataclass(frozen=True)
class ImageOptions:
    """How pictures become inputs. `docs/data.md` says what each option means."""

    image_mode: str | None = None
    image_layout: str | None = None
    image_channel_order: str | None = None
    mean: float | Sequence[float] | None = None
    stddev: float | Sequence[float] | None = None
    resize: int | Size | None = None
    crop: int | Size | None = None
    letterbox: bool | str | None = None

    @property
    def given(self) -> list[str]:
        return [each.name for each in fields(ImageOptions) if getattr(self, each.name) is not None]

    @property
    def says_values(self) -> bool:
        return not set(_VALUES).isdisjoint(self.given)


@dataclass(frozen=True)
class ProcessorOptions(ImageOptions):
    """The same from a model's own file, which can say more. Its mean is always in pixels."""

    source: str = ""
    longest: int | None = None  # a limit on the longer side, where `resize` is the shorter
    resample: int = 2  # Pillow's number for a filter: bilinear
    spares_fitting: bool = False  # an array of the input's own shape is ready as it is


def completed(given: ImageOptions, remembered: Preparation) -> ImageOptions:
    """What the user says now, and for the rest what the module was calibrated with."""
    said = {name: getattr(given, name) for name in given.given}
    kept = dict(remembered.options)
    for key in kept.keys() - {*vars(ImageOptions()), *_GEOMETRY}:
        raise Error(f"the module has the option {key!r} for its pictures; upgrade relayq")
    is_of_processor = "resample" in kept
    if remembered.is_folded:
        # The flags that it was made with may be repeated, but must not be applied twice.
        for name in (x for x in said if x not in _GEOMETRY):
            if not np.array_equal(said[name], kept.get(name, ())):
                raise Error(
                    f"{name}: {remembered.input!r} takes plain pixels and prepares them itself"
                )
        kept, said = ({key: x[key] for key in x if key in _GEOMETRY} for x in (kept, said))
        kept["image_layout"] = CAMERA
    for group in (x for x in (_VALUES, _GEOMETRY) if not said.keys().isdisjoint(x)):
        kept = {key: value for key, value in kept.items() if key not in group}
    source = "the module" * (is_of_processor and not given.says_values)
    spares_fitting = remembered.is_folded and not given.given
    return ProcessorOptions(source=source, spares_fitting=spares_fitting, **kept | said)


class Preprocessing:
    """Turns pixels into one sample of an input. A batch axis, if the input has one, has size 1."""

    def __init__(self, tensor: TensorType, options: ImageOptions) -> None:
        self._dtype, self._options = np.dtype(tensor.dtype), options
        self._processor = options if isinstance(options, ProcessorOptions) else ProcessorOptions()
        layout = _choice("image_layout", options.image_layout, IMAGE_LAYOUTS)
        self._order = _choice("image_channel_order", options.image_channel_order, CHANNEL_ORDERS)
        self._layout = _layout(tensor, layout)
        axes = zip(self._layout, tensor.shape, strict=True)
        sizes = {axis: size for axis, size in axes if isinstance(size, int)}
        if "F" in sizes:
            sizes["H"] = sizes["W"] = math.isqrt(sizes["F"])
        self.channels = sizes.get("C", 3 if "C" in self._layout else 1)
        self._height, self._width = sizes.get("H"), sizes.get("W")
        self._resize = _size("resize", options.resize)
        crop = _size("crop", options.crop)
        self._crop = (crop, crop) if isinstance(crop, int) else crop
        place = LETTERBOXES[0] if options.letterbox is True else options.letterbox or None
        self._letterbox = _choice("letterbox", place, LETTERBOXES)
        if self._letterbox:
            self._resize = self._box()
        elif self._height and self._width and (self._resize or self._crop):
            if self._processor.source and isinstance(self._resize, tuple) and not self._crop:
                self._resize = (self._height, self._width)  # it was exported for another size
            self._crop = self._crop or (self._height, self._width)
            if self._crop != (self._height, self._width):
                raise Error(f"crop={options.crop} is not its size, {self._height}x{self._width}")
        mode = _choice("image_mode", options.image_mode, tuple(IMAGE_MODES))
        self._mode = mode or ("neg128to127" if tensor.dtype == "int8" else "0to255")
        self._stddev = self._per_channel("stddev", options.stddev, 1)
        self._mean = self._per_channel("mean", options.mean, 0)
        if not self._processor.source:
            self._mean = self._in_pixels(self._mean, mode)
        if not (self._stddev > 0).all():
            raise Error(f"stddev must be positive, not {options.stddev}")
        # A mean or a deviation above 1 is in pixels, and so says as much as a mode.
        if self._dtype.kind == "f" and mode is None and max(*abs(self._mean), *self._stddev) <= 1:
            raise Error(_NO_RANGE)

    def _box(self) -> Size:
        own = (self._height, self._width) if self._height and self._width else None
        box = (self._resize, self._resize) if isinstance(self._resize, int) else self._resize or own
        if self._crop or box is None or own not in (None, box):
            raise Error(
                "letterbox fits the whole picture into the input's size, or into that of resize "
                "where the input has none; it takes no crop, and no other size"
            )
        return box

    @property
    def _channel_order(self) -> list[int]:
        is_reversed = self._order == "BGR" and self.channels > 1
        return ([2, 1, 0, 3] if is_reversed else [0, 1, 2, 3])[: self.channels]

    def record(self, input: str) -> Preparation:
        """For a module to remember."""
        low, high = IMAGE_MODES[self._mode]
        gain = (high - low) / 255 / self._stddev
        names = [*self._options.given, *("longest", "resample") * bool(self._processor.source)]
        told = ((name, getattr(self._options, name)) for name in names)
        options = tuple((name, np.asarray(x).tolist()) for name, x in told if x is not None)
        colours, _, _ = str(self).partition(",")
        geometry = [f"{key} {value}" for key, value in options if key in _GEOMETRY[:3]]
        description = ", ".join([colours, self._layout, *geometry])
        offset = low - self._mean * gain
        return Preparation(
            input, self._layout, self._channel_order, gain, offset, options, description
        )

    @property
    def has_batch_axis(self) -> bool:
        return self._layout.startswith("N")

    def __call__(self, pixels: Array) -> Array:
        size, resample = self._resize_for(pixels), self._processor.resample
        if self._letterbox and size:
            pixels = pictures.letterbox(pixels, self.channels, size, self._letterbox == "centre")
        else:
            pixels = pictures.fit(pixels, self.channels, size, self._crop, resample)
        pixels = pixels[..., self._channel_order]
        low, high = IMAGE_MODES[self._mode]
        values = (pixels - self._mean) / self._stddev * (high - low) / 255 + low
        sample: Array = values.astype(self._dtype)
        if self._dtype.kind != "f" and not np.array_equal(sample, values):
            raise Error(f"the image mode, mean and stddev give values that {self._dtype} lacks")
        if "F" in self._layout:
            return sample.reshape(1, -1)
        axes = ["NHWC".index(axis) for axis in self._layout]
        unused = [axis for axis in range(4) if axis not in axes]
        return np.ascontiguousarray(sample[None].transpose(unused + axes)[(0,) * len(unused)])

    def __str__(self) -> str:
        colours = "grey" if self.channels == 1 else (self._order or "RGB")
        layout = self._layout.replace("NF", "flattened")
        source = self._processor.source
        values = f"scaled as {source} says" if source else f"image mode {self._mode}"
        return f"{colours}{'A' * (self.channels == 4)}, {layout}, {values}"

    def _resize_for(self, pixels: Array) -> Size | None:
        """With no option, a picture is stretched to the sizes that the input fixes."""
        height, width = pixels.shape[:2]
        if isinstance(self._resize, int):
            wanted, side, longest = self._resize, min(height, width), self._processor.longest
            if longest and max(height, width) * wanted > longest * side:
                wanted, side = longest, max(height, width)
            return max(height * wanted // side, 1), max(width * wanted // side, 1)
        if self._resize or self._crop:
            return self._resize
        return (
            self._height or max(round(height * (self._width or width) / width), 1),
            self._width or max(round(width * (self._height or height) / height), 1),
        )

    def _per_channel(self, name: str, value: Any, default: float) -> Array:
        try:
            values = np.array(default if value is None else value, np.float64).reshape(-1)
        except (TypeError, ValueError):
            values = np.empty(0)
        if len(values) not in (1, self.channels) or not np.isfinite(values).all():
            raise Error(
                f"{name} must be one number, or one for each of its {self.channels} channel(s), "
                f"not {value!r}"
            )
        return values

    @staticmethod
    def _in_pixels(mean: Array, mode: str | None) -> Array:
        """Glow gives means from 0 to 255 in every mode, and torchvision from 0 to 1."""
        if not 0 < np.abs(mean).max() <= 1:
            return mean
        if mode != "0to1":
            mend = f"use image mode 0to1, not {mode}" if mode else "add image mode 0to1"
            raise Error(f"the mean {mean.tolist()} is for pixels from 0 to 1: {mend}")
        return mean * 255


def _choice(name: str, value: object, choices: Sequence[str]) -> str | None:
    if value is None:
        return None
    for choice in choices:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise Error(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _size(name: str, value: Any) -> int | Size | None:
    if value is None:
        return None
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    counts = all(isinstance(size, int | np.integer) and size > 0 for size in sizes)
    if not counts or len(sizes) not in (1, 2):
        raise Error(f"{name} must be a number of pixels, or a height and a width, not {value!r}")
    return int(sizes[0]) if len(sizes) == 1 else (int(sizes[0]), int(sizes[1]))


def _layout(tensor: TensorType, asked: str | None) -> str:
    """The letters of the input's axes. F is a square grey picture, flattened."""
    shape = tensor.shape
    if len(shape) == 2 and isinstance(shape[1], int) and math.isqrt(shape[1]) ** 2 == shape[1]:
        return "NF"
    layouts = [name[-len(shape) :] for name in ([asked] if asked else IMAGE_LAYOUTS)]
    counts = {name: shape[name.index("C")] for name in layouts if len(shape) in (3, 4)}
    if fitting := [name for name, count in counts.items() if count in _CHANNELS]:
        # In (1, 4, 100, 3), say, the 3 is the likelier count of channels.
        return max(fitting, key=lambda name: counts[name] == 3)
    if len(shape) == 3:
        return "NHW"
    free = [name for name, count in counts.items() if dims.may_equal(count, 3)]
    if len(free) == 1:
        return free[0]
    if free:
        raise Error("its shape does not show where the channels are: give the image layout")
    raise Error(
        f"its shape is not that of pictures with 1, 3 or 4 channels{f' in {asked}' * bool(asked)}; "
        "give it .npy or .npz files"
    )
