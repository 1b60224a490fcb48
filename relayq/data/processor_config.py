"""Hugging Face's `preprocessor_config.json`, as options for pictures."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relayq.data.lines import read_json
from relayq.data.preprocessing import ImageOptions, ProcessorOptions
from relayq.errors import Error
from relayq.host.files import PathLike, as_path, quoted
from relayq.ir.types import require

_NAME = "preprocessor_config.json"
_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize")
_FLIPS = ("do_flip_channel_order", "do_flip_channels")
# These concern labels, or what relayq does anyway. Padding with no size only evens out a batch.
_HARMLESS = ("do_convert_rgb", "do_convert_annotations", "do_reduce_labels", "do_pad")
_UNSUPPORTED = ("pad_size", "keep_aspect_ratio", "size_divisor", "ensure_multiple_of")
_OF_PICTURES = ("image_mean", "image_std", "rescale_factor", "do_rescale", *_FLIPS)
# From this size on, a processor with a `crop_pct` stretches the picture and does not crop it.
_UNCROPPED_SIZE = 384


def config_beside(model: PathLike) -> Path | None:
    """A repository on the hub keeps its ONNX files in a folder of that name, below the file."""
    path = Path(os.path.abspath(as_path(model)))
    folder = path if path.is_dir() else path.parent
    paths = [folder / _NAME, *[folder.parent / _NAME] * (folder.name == "onnx")]
    return next(filter(os.path.isfile, paths), None)


def read_config(path: PathLike, given: ImageOptions) -> ProcessorOptions:
    """What the file says, but for the sizes and orders that are `given`."""
    config = read_json(path, "the preprocessor's file")
    try:
        require(isinstance(config, dict), "it is not a JSON object")
        require(not config.keys().isdisjoint(_OF_PICTURES), "it does not say how to scale pixels")
        for key, value in config.items():
            is_unknown = key.startswith("do_") and key not in (*_STEPS, *_FLIPS, *_HARMLESS)
            require(not (value and (is_unknown or key in _UNSUPPORTED)), f"relayq has no {key}")
        fields = _values(config) | (
            {} if given.resize or given.crop or given.letterbox else _geometry(config)
        )
    except (Error, KeyError, TypeError, ValueError, ArithmeticError) as problem:
        reason = f"it lacks {problem}" if isinstance(problem, KeyError) else problem
        raise Error(
            f"cannot follow {quoted(path)}: {reason}; give --image-mode and the other options for "
            "pictures in its place"
        ) from None
    own = {name: getattr(given, name) for name in given.given}
    return dataclasses.replace(ProcessorOptions(source=quoted(path), **fields), **own)


def _values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Its `(pixel * factor - offset - mean) / std`, with the mean and the deviation in pixels."""
    factor = float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1
    require(factor > 0, "its rescale_factor is not positive")
    mean, stddev = np.zeros(1), np.ones(1)
    if config.get("do_normalize", "image_mean" in config):
        mean, stddev = (np.array(config[key], np.float64) for key in ("image_mean", "image_std"))
    if config.get("include_top"):  # EfficientNet divides by the deviation twice
        stddev = stddev * np.array(config["image_std"], np.float64)
    return {
        "image_mode": "0to255",
        "mean": ((mean + bool(config.get("rescale_offset"))) / factor).tolist(),
        "stddev": (stddev / factor).tolist(),
        "image_channel_order": "BGR" if any(map(config.get, _FLIPS)) else None,
    }


def _geometry(config: Mapping[str, Any]) -> dict[str, Any]:
    crop = _sides(config["crop_size"]) if config.get("do_center_crop") else None
    size, longest = config.get("size"), config.get("max_size")
    if size is None or not config.get("do_resize", True):
        return {"crop": crop}
    if isinstance(size, dict) and "shortest_edge" in size:
        size, longest = size["shortest_edge"], size.get("longest_edge")
    elif not (isinstance(size, int) and (crop or longest or "crop_pct" in config)):
        size = _sides(size)
    if isinstance(size, int) and config.get("crop_pct"):
        if crop or size < _UNCROPPED_SIZE:
            size, crop = int(size / config["crop_pct"]), crop or (size, size)
        else:
            size = (size, size)
    resample = int(config.get("resample", ProcessorOptions.resample))
    require(0 <= resample <= 5, f"Pillow has no filter {resample}")
    return {"resize": size, "crop": crop, "longest": longest and int(longest), "resample": resample}


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    height, width = size if isinstance(size, list) else (size, size)
    return height, width
