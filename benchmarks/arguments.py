"""The command-line arguments that the benchmarks share."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import zoo


def parser(
    command: str, description: str | None, models: Sequence[str], known: Sequence[str] = zoo.MODELS
) -> argparse.ArgumentParser:
    """Takes `names`, which are `models` unless other `known` ones are given, and `data`."""
    made = argparse.ArgumentParser(f"python -m {command}", description=description)
    made.add_argument(
        "names", nargs="*", type=functools.partial(_model, known), default=models, metavar="NAME",
        help=f"default: {', '.join(models)}",
    )  # fmt: skip
    made.add_argument(
        "--data", type=Path, default=zoo.SHARED, metavar="FOLDER",
        help="holds data/ and models/ (default: ../shared)",
    )  # fmt: skip
    return made


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more")
        return int(text)

    return count


def _model(known: Sequence[str], name: str) -> str:
    if name not in known:
        raise argparse.ArgumentTypeError(f"no model {name!r}; choose from {', '.join(known)}")
    return name
