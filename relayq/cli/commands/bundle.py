"""Compile a model into an object file, a header and weights, to run from C.

examples:
  relayq bundle mnist.rq -o build --name mnist
  relayq bundle resnet18.rq -o build --shape 1,3,224,224 --target cpu:neon-dot --threads 4
  relayq bundle minilm.rq -o build --max-shape input_ids=1,128
  relayq bundle kws.tflite -o build --target cortex-m4 --ram 64K
  make -C build

It does not quantize: a float model gives a float bundle.
"""

import argparse
import dataclasses
import shlex

from relayq.cli import models, values
from relayq.cli.output import Result
from relayq.errors import Error
from relayq.export.bundle import Bundle, to_bundle
from relayq.host.files import quoted
from relayq.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="made if need be")
    group = parser.add_argument_group("the bundle")
    group.add_argument(
        "--name", default="model", help="of its files and C functions (default: model)"
    )
    group.add_argument(
        "--max-shape",
        type=values.named_shape,
        action="append",
        default=[],
        metavar="[NAME=]1,128",
        help="let each call give its sizes, up to this shape of an input, or this value of a size",
    )
    group.add_argument(
        "--target",
        default="cpu",
        help="cpu (this processor; the default), or any of a kind: cpu:avx2, cpu:neon-dot, "
        "cpu:armv7, wasm32, cortex-m4, cortex-m55, ...",
    )
    group.add_argument("--system", help="linux, macos or windows (default: this one)")
    group.add_argument(
        "--float-abi", metavar="ABI", help="for a Cortex-M: hard (default), or soft to use no FPU"
    )
    for name, what in ("ram", "workspace, inputs and outputs"), ("flash", "code and weights"):
        group.add_argument(
            f"--{name}",
            type=values.nbytes,
            metavar="BYTES",
            help=f"refuse a model that needs more for its {what}; 64K is 65,536",
        )
    group.add_argument(
        "--threads",
        type=values.positive,
        default=1,
        metavar="N",
        help="the most that a call can use (default: 1)",
    )
    group.add_argument("--embed-weights", action="store_true", help="put them in the object")
    group.add_argument(
        "--integer-io", action="store_true", help="take and give codes in place of floats"
    )
    models.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    bounds = dict(args.max_shape)
    if None in bounds and len(bounds) > 1:
        raise Error("each --max-shape must start with a name, as one of them does")
    bundle = to_bundle(
        models.load(args),
        args.output,
        name=args.name,
        max_shape=bounds.get(None, bounds),
        target=args.target,
        system=args.system,
        threads=args.threads,
        embed_weights=args.embed_weights,
        integer_io=args.integer_io,
        float_abi=args.float_abi,
        ram=args.ram,
        flash=args.flash,
    )
    facts = dataclasses.asdict(bundle) | {"folder": args.output, "ram_size": bundle.ram_size}
    return Result(_summary(bundle), facts)


def _summary(bundle: Bundle) -> str:
    sides = {"input": bundle.inputs, "output": bundle.outputs}
    varies = {"input": bool(bundle.sizes), "output": bundle.gives_shapes}
    weights = f"{bundle.weights_size:,} of weights" if bundle.weights_size else "weights embedded"
    files = [
        f"{stem}{number if len(tensors) > 1 else ''}.raw"
        for stem, tensors in (("IN", bundle.inputs), ("OUT", bundle.outputs))
        for number, _ in enumerate(tensors, 1)
    ]
    make, program = f"make -C {shlex.quote(str(bundle.folder))}", bundle.folder / bundle.name
    then = f"&& {shlex.quote(str(program))} {' '.join(files)}"
    sizes = (
        f"{bundle.code_size:,} bytes of code, {bundle.workspace_size:,} of workspace, {weights}."
    )
    if not bundle.system:
        then = f"run FILES={shlex.quote(' '.join(files))}"
    if bundle.stack_size:
        sizes = (
            f"{bundle.flash_size:,} bytes of flash, {bundle.ram_size:,} of RAM with the inputs and "
            f"outputs, and {bundle.stack_size:,} of stack."
        )
    lines = [
        f"Wrote {quoted(bundle.folder)}, for {bundle.architecture} with "
        f"{', '.join(bundle.features) or 'no extension'}.",
        sizes,
        *(f"  size {name}: 0 to {most:,}" for name, most in bundle.sizes.items()),
        *(
            f"  {side} {t.name}: {'up to ' * varies[side]}{t.dtype}{list(t.shape)}"
            for side in sides
            for t in sides[side]
        ),
        *(f"  pictures for {t.name}: {t.pictures.text}" for t in bundle.inputs if t.pictures),
        *(f"  state: {output} feeds {input}" for output, input in bundle.state.items()),
        *(f"{file} is your own, or changed, so it was left as it is." for file in bundle.kept),
        f"Next: {make} {then}",
    ]
    return "\n".join(map(printable, lines))
