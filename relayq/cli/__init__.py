"""The `relayq` command. Each module of `commands` is a subcommand."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence

from relayq import __version__
from relayq.cli import commands
from relayq.cli.output import as_json, tell
from relayq.errors import AccuracyWarning, Error, PerformanceWarning

_DESCRIPTION = "Turn a trained float model into a fast, accurate int8 one, and look inside it."
_EXAMPLES = """examples:
  relayq quantize mnist-8.onnx --data digits/ --image-mode 0to1 -o mnist.rq
  relayq run mnist.rq --data seven.png --image-mode 0to1

`relayq COMMAND --help` lists the options of a command."""


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, or 1 for bad input. Bad usage exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal cannot show
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", AccuracyWarning)
            warnings.simplefilter("default", PerformanceWarning)
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            result = args.run(args)
        if args.json or result.text is not None:
            print(as_json(result.facts) if args.json else result.text, flush=True)
    except Error as problem:
        tell(f"error: {problem}")
        return 1
    except MemoryError:
        tell("error: there is not enough memory; use a smaller --minibatch or smaller inputs")
        return 1
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def build_parser() -> argparse.ArgumentParser:
    plain = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "relayq", description=_DESCRIPTION, epilog=_EXAMPLES, formatter_class=plain
    )
    parser.add_argument("--version", action="version", version=f"relayq {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary, _, examples = (command.__doc__ or "").partition("\n\n")
        subparser = subparsers.add_parser(
            found.name,
            help=summary,
            description=summary,
            epilog=examples,
            usage="%(prog)s MODEL [options]",
            formatter_class=plain,
            allow_abbrev=False,  # a new option would break scripts that abbreviate
        )
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
