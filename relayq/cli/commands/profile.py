"""Record the ranges that a model's tensors take on some data, to quantize from later.

examples:
  relayq profile resnet.onnx --data photos/ --image-mode 0to1 -o resnet.yaml
  relayq profile resnet.onnx --load-profile day.yaml night.yaml -o both.yaml

The file written beside the profile holds samples of your data.
"""

import argparse

from relayq.cli import inputs, models, profiles
from relayq.cli.destinations import check_outputs
from relayq.cli.output import Result
from relayq.host.files import quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", "--dump-profile", required=True, metavar="FILE.yaml", help="the profile"
    )
    profiles.add_arguments(parser)
    models.add_arguments(parser)
    inputs.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    check_outputs(profiles.files([args.output]), [args.model, *profiles.files(args.load_profile)])
    mod = models.load(args)
    dataset = inputs.load(args, mod, minibatch=1)
    profiles.gather(args, mod, dataset).save(args.output)
    count = len(dataset.samples) if dataset else 0
    sources = [f"{count:,} sample(s)"] * bool(count) + list(map(quoted, args.load_profile))
    text = f"Wrote {quoted(args.output)}, from {' and '.join(sources)}."
    return Result(text, {"output": args.output, "samples": count, "merged": args.load_profile})
