"""The model that a command names, and the options that build it."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

import relayq
from relayq.cli import values
from relayq.errors import Error
from relayq.frontend.mxnet.sources import checkpoints_beside
from relayq.host import file_kinds
from relayq.host.files import as_path, quoted
from relayq.ir import Array, IRModule, specialize
from relayq.passes.bind import BindParams, BorrowParams
from relayq.runtime.paging import paged
from relayq.runtime.shapes import given_sizes
from relayq.runtime.state import with_state

Shapes = dict[str | None, tuple[int, ...]]  # None stands for the only input

_KIND_OF_SUFFIX = {
    ".json": file_kinds.MXNET,
    ".onnx": file_kinds.ONNX,
    ".params": file_kinds.MXNET,
    ".pt2": file_kinds.PT2,
    ".rq": file_kinds.RELAYQ,
    ".tflite": file_kinds.TFLITE,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .onnx, .tflite, .pt2 or .rq file, MXNet's NAME-symbol.json, "
        "or a hub name or folder",
    )
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--shape",
        type=values.named_shape,
        action="append",
        default=[],
        metavar="[NAME=]1,3,224,224",
        help="fix the shape of an input; repeat it for several",
    )
    group.add_argument(
        "--params", metavar="FILE", help="MXNet's weights (default: the NAME-*.params beside it)"
    )
    group.add_argument(
        "--allow-code",
        action="store_true",
        help="let a .pt2 file that you trust run code, as its pickles do",
    )
    group.add_argument(
        "--state",
        type=values.state_pair,
        nargs="+",
        action="extend",
        metavar="OUTPUT=INPUT",
        help="outputs that feed inputs of the next call; a * on each side stands for the same text",
    )
    for side, verb in ("inputs", "start"), ("outputs", "end"):
        group.add_argument(
            f"--cut-{side}",
            nargs="+",
            action="extend",
            metavar="TENSOR",
            help=f"use only the part of the model that {verb}s at these tensors",
        )


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument(
        "--target", default="cpu", help="cpu (default), cpu:avx2 and the like, cuda or reference"
    )
    group.add_argument("--threads", type=values.positive, metavar="N", help="default: every core")


def build(mod: IRModule, args: argparse.Namespace) -> relayq.Model:
    return relayq.build(mod, target=args.target, threads=args.threads)


def load(args: argparse.Namespace) -> IRModule:
    """The module, with its weights bound."""
    shapes = dict(args.shape)
    new_inputs = [None, *args.cut_inputs] if args.cut_inputs else []
    after_cut = {name: shapes.pop(name) for name in new_inputs if name in shapes}
    mod = read(args.model, args.params, shapes, args.allow_code)
    if args.cut_inputs or args.cut_outputs:
        mod = relayq.cut(mod, args.cut_inputs, args.cut_outputs)
    mod = _with_shapes(mod, after_cut)
    return with_state(mod, _state(args.state, mod.main.output_names) if args.state else None)


def _state(patterns: list[tuple[str, str]], outputs: Sequence[str]) -> dict[str, str]:
    """A pattern that fits no output stays as it is, for the error to name."""
    state: dict[str, str] = {}
    for output, input in patterns:
        pattern = re.escape(output).replace(r"\*", "(.*)")
        found = filter(None, (re.fullmatch(pattern, name) for name in outputs))
        pairs = {match[0]: input.replace("*", "".join(match.groups())) for match in found}
        state |= pairs or {output: input}
    return state


def read(
    name: str, weights: str | None = None, shapes: Shapes | None = None, allow_code: bool = False
) -> IRModule:
    path, shapes = as_path(name), shapes or {}
    kind = _kind_to_read(name)
    if kind is file_kinds.MXNET:
        mod, params = _from_mxnet(path, weights, shapes)
        return BindParams(params)(mod)
    if weights is not None:
        raise Error(f"--params is for MXNet models; {quoted(path)} holds its own weights")
    if kind is file_kinds.RELAYQ:
        return _with_shapes(relayq.load(path), shapes)
    if kind is file_kinds.TRANSFORMERS:
        mod, params = relayq.frontend.from_transformers(name)
    elif kind is file_kinds.PT2:
        mod, params = relayq.frontend.from_pytorch(path, allow_code=allow_code)
    else:
        load = (
            relayq.frontend.from_tflite if kind is file_kinds.TFLITE else relayq.frontend.from_onnx
        )
        named = {} if None in shapes else {str(name): shape for name, shape in shapes.items()}
        mod, params = load(path, named or None)
        shapes = {} if named else shapes
    arrays = list(params.values())  # nobody else has them, so they need no copy in memory
    params = dict(zip(params, paged([x.view for x in arrays], arrays), strict=True))
    return _with_shapes(BorrowParams(params)(mod), shapes)


def _kind_to_read(name: str) -> file_kinds.Kind:
    """By its contents, else by its name. The reader of ONNX says what any other file is."""
    if found := file_kinds.kind_of(name, by_name=False):
        return found
    if named := _KIND_OF_SUFFIX.get(Path(name).suffix.lower()):
        return named
    # OWNER/MODEL, unless it is a file's name mistyped.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    is_path = os.path.isdir(os.path.dirname(name)) or file_kinds.kind_of_suffix(name)
    return file_kinds.TRANSFORMERS if is_hub_name and not is_path else file_kinds.ONNX


def _from_mxnet(
    path: Path, weights: str | None, shapes: Shapes
) -> tuple[IRModule, dict[str, Array]]:
    """Either of the two files leads to the other."""
    prefix = path.with_name(re.sub(r"(?i)(-symbol)?\.json$|(-\d+)?\.params$", "", path.name) or "_")
    symbol = path if path.suffix.lower() == ".json" else Path(f"{prefix}-symbol.json")
    if weights is None and symbol != path:
        weights = str(path)
    if weights is None and os.path.exists(symbol):
        found = checkpoints_beside(symbol)
        if len(found) != 1:
            raise Error(
                f"{quoted(symbol)} has {len(found) or 'no'} files of weights beside it; "
                "name one with --params"
            )
    # MXNet calls a model's only input "data".
    named = {name or "data": shape for name, shape in shapes.items()}
    return relayq.frontend.from_mxnet(symbol, named or None, arg_params=weights)


def _with_shapes(mod: IRModule, shapes: Shapes) -> IRModule:
    """Give the symbolic sizes of the inputs their values."""
    if not shapes:
        return mod
    if None in shapes and len(shapes) > 1:
        raise Error("each --shape must start with the name of its input, as one of them does")
    named = {name: shape for name, shape in shapes.items() if name is not None}
    sizes = given_sizes(mod.main, named or shapes[None], "--shape")
    return mod.map_main(lambda function: specialize(function, sizes))
