"""Write a model in another format.

examples:
  relayq export model.rq -o model.qdq.onnx
  relayq export model.rq -o model.dot
"""

import argparse
import functools

import relayq
from relayq.cli import models
from relayq.cli.destinations import check_outputs
from relayq.cli.output import Result, Writer, model_writer
from relayq.host.files import quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="its suffix is the format: .onnx (QDQ), .dot (Graphviz), .txt (the IR) or .rq",
    )
    add_format_arguments(parser)
    models.add_arguments(parser)


def add_format_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--signed-weights",
        action="store_true",
        help="int8 weights in a .onnx file: faster in other runtimes, wrong on x86 without VNNI",
    )


def writer(args: argparse.Namespace) -> Writer:
    write = model_writer(args.output)
    if not args.signed_weights:
        return write
    if write is not relayq.export.to_onnx:
        raise relayq.Error(f"--signed-weights is for a .onnx file, not for {quoted(args.output)}")
    return functools.partial(relayq.export.to_onnx, signed_weights=True)


def run(args: argparse.Namespace) -> Result:
    write = writer(args)
    check_outputs([args.output], [args.model])
    write(models.load(args), args.output)
    return Result(f"Wrote {quoted(args.output)}.", {"output": args.output})
