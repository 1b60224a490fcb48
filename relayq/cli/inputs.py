"""The options that say which data to read, and how."""

from __future__ import annotations

import argparse
import dataclasses
import os

from relayq import data
from relayq.cli import values
from relayq.cli.output import tell
from relayq.data.preprocessing import (
    CHANNEL_ORDERS,
    IMAGE_LAYOUTS,
    IMAGE_MODES,
    LETTERBOXES,
    ImageOptions,
)
from relayq.data.processor_config import config_beside
from relayq.errors import Error, suggest
from relayq.host.files import read_text
from relayq.ir import IRModule
from relayq.ir.language import language_of, takes_only_text
from relayq.language import Tokenizer
from relayq.language.passages import Feed, from_text
from relayq.passes.quantization.preparations import preparations_of

_IMAGE_OPTIONS = [field.name for field in dataclasses.fields(ImageOptions)]


def add_arguments(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        required=required,
        metavar="[NAME=]PATH",
        help="a folder, a glob, a list file, pictures, .npy or .npz files (FILE.npz:ARRAY picks "
        "one array); NAME= says which input they are for. A language model takes .txt files",
    )
    add(
        "--minibatch",
        type=values.positive,
        metavar="N",
        help="samples in each call (default: one, but `run` takes an array whole). A model with a "
        "fixed batch gets that many, and a short last batch is filled with repeats",
    )
    add = parser.add_argument_group(
        "pictures", "Size, layout and channel count follow the model's input."
    ).add_argument
    add(
        "--image-mode",
        type=str.lower,
        choices=IMAGE_MODES,
        help="the range that pixels are mapped to (default: as a preprocessor_config.json beside "
        "the model says; a float input needs one or the other)",
    )
    add("--image-layout", type=str.upper, choices=IMAGE_LAYOUTS, help="the order of the axes")
    add("--image-channel-order", type=str.upper, choices=CHANNEL_ORDERS, help="default: RGB")
    add(
        "--mean",
        type=values.numbers,
        metavar="A,B,C",
        help="subtracted from each channel: 0 to 255, or 0 to 1 with --image-mode 0to1",
    )
    add("--stddev", type=values.numbers, metavar="A,B,C", help="then each channel is divided by it")
    add(
        "--resize",
        type=values.sizes,
        metavar="N|HxW",
        help="the shorter side, or both, before the crop (default: stretch to the input's size)",
    )
    add(
        "--crop",
        type=values.sizes,
        metavar="N|HxW",
        help="the centre to keep (default after --resize: the input's size)",
    )
    add(
        "--letterbox",
        nargs="?",
        const=LETTERBOXES[0],
        choices=LETTERBOXES,
        help="keep the whole picture and its proportions, in the centre (default) or at the top "
        "left corner, and fill the rest with grey",
    )


def load(args: argparse.Namespace, mod: IRModule, *, minibatch: int | None) -> data.Dataset | None:
    """None without `--data`. `minibatch` is the command's default."""
    options = {name: getattr(args, name) for name in _IMAGE_OPTIONS}
    if args.data is None:
        for name in ImageOptions(**options).given:
            raise Error(f"--{name.replace('_', '-')} says how to read pictures, so it needs --data")
        return None
    sources = _sources(args.data, [param.label for param in mod.main.params])
    dataset = data.load(
        sources,
        mod,
        minibatch=args.minibatch or minibatch,
        preprocessor_config=config_beside(args.model),
        **options,
    )
    if not ImageOptions(**options).says_values:
        for name, how in (x for x in dataset.pictures.items() if x[0] not in preparations_of(mod)):
            tell(f"note: {name!r} gets pictures as {how}; --image-mode changes the range")
    return dataset


def passages(args: argparse.Namespace, mod: IRModule) -> list[Feed] | None:
    """None unless `--data` is .txt files, for a model that takes only text."""
    language, paths = language_of(mod), args.data or ()
    is_text = paths and all(path.lower().endswith(".txt") for path in paths)
    if not (is_text and language and takes_only_text(mod)):
        return None
    tokenizer = Tokenizer(mod)
    text = "\n\n".join(read_text(path, "the calibration text").strip() for path in paths)
    ids = tokenizer.encode(text, add_special_tokens=False)
    prefix = [token for token in tokenizer.encode("")[:1] if token in language.start]
    return from_text(mod, language, ids, prefix)


def _sources(entries: list[str], inputs: list[str]) -> list[str] | dict[str, list[str]]:
    """A path with no name belongs to the name before it, as a shell's expansion needs."""
    found: dict[str | None, list[str]] = {}
    current: str | None = None
    for entry in entries:
        named = [name for name in inputs if entry.startswith(f"{name}=")]
        if named and not os.path.exists(entry):
            current = max(named, key=len)
            entry = entry[len(current) + 1 :]
        elif not os.path.exists(entry) and os.path.exists(entry.partition("=")[2]):
            name = entry.partition("=")[0]
            raise Error(f"there is no input {name!r}, only {inputs}{suggest(name, inputs)}")
        found.setdefault(current, []).append(entry)
    if list(found) == [None]:
        return found[None]
    if None in found:
        raise Error(f"--data {found[None][0]!r} needs the name of its input, as the others have")
    return {name: paths for name, paths in found.items() if name is not None}
