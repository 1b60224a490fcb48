"""Quantize a float model to int8, with scales chosen from sample data or from a profile.

examples:
  relayq quantize mnist-8.onnx --data digits/ --image-mode 0to1 -o mnist.rq
  relayq quantize bert.onnx --data input_ids=ids.npy attention_mask=masks.npy -o bert.rq
  relayq quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.rq
  relayq quantize resnet.onnx --load-profile resnet.yaml --calibrate-mode mse -o resnet.rq

It ends with each output's estimated SQNR for new data, and its measured SQNR
on the first 32 calls of the calibration data, which flatter the model. To
measure on new data, use the compare command.
"""

import argparse
import itertools
import os
from collections.abc import Iterable
from typing import Any

import relayq
from relayq.cli import inputs, models, profiles, qconfig
from relayq.cli.commands import export
from relayq.cli.destinations import check_outputs
from relayq.cli.output import Result
from relayq.cli.summary import summarize
from relayq.host.files import quoted
from relayq.ir import IRModule
from relayq.ir.language import language_of
from relayq.report.text import printable
from relayq.report.verdict import Verdict

# Enough to rank the layers, and few beside the work of quantizing.
_VERDICT_CALLS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="a .rq file, or .onnx for QDQ")
    add("--dump-profile", metavar="FILE.yaml", help="also keep the profile of the data")
    add("--dump-graph", metavar="FILE.dot", help="also write the result's graph for Graphviz")
    export.add_format_arguments(parser)
    profiles.add_arguments(parser)
    models.add_arguments(parser)
    inputs.add_arguments(parser)
    qconfig.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    write = export.writer(args)
    outputs = [args.output, *profiles.files([args.dump_profile]), args.dump_graph]
    check_outputs(outputs, [args.model, *profiles.files(args.load_profile)])
    with relayq.qconfig(**qconfig.options(args)):
        mod = models.load(args)
        dataset: Any = inputs.passages(args, mod) or inputs.load(args, mod, minibatch=1)
        if args.load_profile or args.dump_profile or args.workers:
            profile = profiles.gather(args, mod, dataset)
            qmod = relayq.quantize(mod, profile=profile)
            if dataset is None:
                dataset = [_feed(mod, sample.inputs) for sample in profile.samples.values()]
            if args.dump_profile:
                profile.save(args.dump_profile)
        else:
            qmod = relayq.quantize(mod, dataset=dataset)
    write(qmod, args.output)
    if args.dump_graph:
        relayq.export.to_dot(qmod, args.dump_graph)
    size = os.path.getsize(args.output)
    if args.fold_preprocessing:  # a profile's samples are no longer its inputs
        dataset = inputs.load(args, qmod, minibatch=1)
    lines, facts = _verdict(mod, qmod, dataset)
    text = "\n".join([*map(printable, lines), f"Wrote {quoted(args.output)}, {size:,} bytes."])
    return Result(text, {"output": args.output, "bytes": size, **summarize(qmod).facts, **facts})


def _feed(mod: IRModule, arrays: Iterable[Any]) -> dict[str, Any]:
    return {param.label: array for param, array in zip(mod.main.params, arrays, strict=True)}


def _verdict(mod: IRModule, qmod: IRModule, dataset: Any) -> tuple[list[str], dict[str, Any]]:
    """A model that came quantized has no float form to compare with, and text has no classes."""
    if dataset is None or language_of(qmod) or not relayq.accuracy(qmod):
        return Verdict.of(qmod, relayq.layers(qmod)).lines(), {}
    report = relayq.compare(mod, None, qmod, itertools.islice(dataset, _VERDICT_CALLS))
    agreements = {x.name: x.top1_agreement for x in report.outputs if x.top1_agreement is not None}
    return report.verdict(f"{report.calls} calibration samples"), {"top1_agreement": agreements}
