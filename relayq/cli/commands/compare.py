"""Measure the error of each layer and output of a quantized model, against the float one.

examples:
  relayq compare mnist-8.onnx mnist.rq --data digits/ --image-mode 0to1
  relayq compare mnist-8.onnx mnist.rq --data digits/ --image-mode 0to1 -o report.html
"""

import argparse
import dataclasses
from pathlib import Path

import relayq
from relayq.cli import inputs, models
from relayq.cli.destinations import check_outputs
from relayq.cli.output import Result
from relayq.errors import Error
from relayq.host.files import quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL QUANTIZED --data PATH [options]"
    parser.add_argument("-o", "--output", metavar="FILE.html", help="also write a page with plots")
    models.add_arguments(parser)
    parser.add_argument("quantized", metavar="QUANTIZED", help="the .rq file made from MODEL")
    inputs.add_arguments(parser, required=True)


def run(args: argparse.Namespace) -> Result:
    if args.output is not None and Path(args.output).suffix.lower() not in (".html", ".htm"):
        raise Error(f"the name {quoted(args.output)} must end in .html")
    check_outputs([args.output], [args.model, args.quantized])
    mod = models.load(args)
    qmod = models.load(argparse.Namespace(**vars(args) | {"model": args.quantized, "params": None}))
    report = relayq.compare(mod, None, qmod, inputs.load(args, qmod, minibatch=1))
    text = str(report)
    if args.output is not None:
        report.to_html(args.output)
        text += f"\nWrote {quoted(args.output)}."
    layers = [{k: v for k, v in vars(row).items() if k != "histogram"} for row in report.layers]
    outputs = list(map(dataclasses.asdict, report.outputs))
    totals = {"calls": report.calls, "beyond_range": report.beyond_range}
    facts = {"layers": layers, "outputs": outputs, "accuracy": relayq.accuracy(qmod)}
    return Result(text, facts | totals)
