"""The options of quantization, as flags. `qconfig` checks their values and holds the defaults."""

from __future__ import annotations

import argparse
from typing import Any


def _precision(text: str) -> tuple[str, str]:
    pattern, _, kind = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(
            f"expected PATTERN=KIND, as in 'head*=int16', not {text!r}"
        )
    return pattern, kind


_SWITCH = {"action": argparse.BooleanOptionalAction}
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "target": (
        "where it will run: cpu (default), cuda, onnx, or a bundle's target, such as cortex-m4",
        {"metavar": "TARGET"},
    ),
    "fold_preprocessing": ("take uint8 RGB pixels, as a camera gives them (default: off)", _SWITCH),
    "calibrate_mode": (
        "auto (default), max, percentile, kl_divergence, mse or global_scale",
        {"metavar": "MODE"},
    ),
    "global_scale": (
        "the range of every tensor under --calibrate-mode global_scale (default: 8)",
        {"type": float, "metavar": "X"},
    ),
    "weight_scale": ("max (default), or power2 for shifts", {"metavar": "KIND"}),
    "activation_scale": ("max or power2 (default: as the weights)", {"metavar": "KIND"}),
    "per_channel": ("a scale for each channel of the weights (default: on)", _SWITCH),
    "symmetric": ("activation ranges centred on zero (default: off)", _SWITCH),
    "rounding": ("UPWARD (default) or TONEAREST", {"type": str.upper, "metavar": "KIND"}),
    "skip": (
        "layer names, glob patterns or operator kinds to keep in float",
        {"nargs": "+", "action": "extend", "metavar": "LAYER"},
    ),
    "precision": (
        "fix the layers that match, named as for --skip, at int8, int16 or float32",
        {"nargs": "+", "action": "extend", "type": _precision, "metavar": "PATTERN=KIND"},
    ),
    "min_sqnr_db": (
        "choose the fastest formats that bring every output to this SQNR",
        {"type": float, "metavar": "DB"},
    ),
    "nbit_input": ("bits of an activation: 2 to 8 (default), or 16", {"type": int, "metavar": "N"}),
    "nbit_weight": (
        "bits of a weight, 2 to 8 (default); 4 are packed",
        {"type": int, "metavar": "N"},
    ),
    "group_size": (
        "4-bit weights that share a scale: 16, 32 (default), 64, 128 or 256",
        {"type": int, "metavar": "N"},
    ),
    "partition_conversions": (
        "disabled (default), enabled or fully_integral",
        {"metavar": "KIND"},
    ),
    "do_simulation": ("stop at the float graph that rounds as int8 will", _SWITCH),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("quantization")
    for name, (meaning, settings) in _FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=meaning, **settings)


def options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    return given | ({"precision": tuple(args.precision)} if args.precision else {})
