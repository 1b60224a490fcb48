"""Compile a model into an object file, a header and weights, to run from C.

examples:
  relayq bundle mnist.rq -o build --name mnist
  relayq bundle resnet18.rq -o build --shape 1,3,224,224 --target cpu:neon-dot --threads 4
  relayq bundle minilm.rq -o build --max-shape input_ids=1,128
  make -C build
"""

import argparse
import dataclasses
import shlex

from relayq.cli import models, values
from relayq.cli.output import Result
from relayq.errors import Error
from relayq.export.bundle import Bundle, to_bundle
from relayq.report.text import printable
from relayq.runtime.files import quoted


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
        help="cpu (this processor; the default), or any of a kind: cpu:avx2, cpu:neon-dot, ...",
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
        threads=args.threads,
        embed_weights=args.embed_weights,
        integer_io=args.integer_io,
    )
    return Result(_summary(bundle), dataclasses.asdict(bundle) | {"folder": args.output})


def _summary(bundle: Bundle) -> str:
    sides = {"input": bundle.inputs, "output": bundle.outputs}
    varies = {"input": bool(bundle.sizes), "output": bundle.gives_shapes}
    weights = f"{bundle.weights_size:,} of weights" if bundle.weights_size else "weights embedded"
    files = [
        f"{stem}{number if len(tensors) > 1 else ''}.raw"
        for stem, tensors in (("IN", bundle.inputs), ("OUT", bundle.outputs))
        for number, _ in enumerate(tensors, 1)
    ]
    program = shlex.quote(f"{bundle.folder}/{bundle.name}")
    lines = [
        f"Wrote {quoted(bundle.folder)}, for {bundle.architecture} with "
        f"{', '.join(bundle.features)}.",
        f"{bundle.code_size:,} bytes of code, {bundle.workspace_size:,} of workspace, {weights}.",
        *(f"  size {name}: 0 to {most:,}" for name, most in bundle.sizes.items()),
        *(
            f"  {side} {t.name}: {'up to ' * varies[side]}{t.dtype}{list(t.shape)}"
            for side in sides
            for t in sides[side]
        ),
        *(f"  state: {output} feeds {input}" for output, input in bundle.state.items()),
        *(f"{file} is your own, or changed, so it was left as it is." for file in bundle.kept),
        f"Next: make -C {shlex.quote(str(bundle.folder))} && {program} {' '.join(files)}",
    ]
    return "\n".join(map(printable, lines))
