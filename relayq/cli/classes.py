"""A classifier's best answers, with their labels."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from relayq import data
from relayq.cli import values
from relayq.errors import Error
from relayq.host.files import quoted
from relayq.ir import Array, Shape

_DEFAULT_COUNT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("classifiers").add_argument
    add(
        "--top-k",
        "--topk",
        type=values.positive,
        metavar="K",
        help=f"show the K best classes of the first output (default: {_DEFAULT_COUNT})",
    )
    add("--labels", metavar="FILE", help="the names of the classes: one a line, or JSON")
    add(
        "--label-offset",
        type=int,
        default=0,
        metavar="N",
        help="the class that the first label names, such as 1 after a background class",
    )
    add(
        "--softmax",
        "--compute-softmax",
        action="store_true",
        help="turn the scores into probabilities",
    )


class Ranking:
    """Ranks one sample's scores, as the options ask. `shape` is the one that the model declares."""

    def __init__(self, args: argparse.Namespace, shape: Shape) -> None:
        self._args, self._shape = args, shape
        self._labels = None if args.labels is None else data.read_labels(args.labels)

    def best(self, name: str, scores: Array) -> list[dict[str, Any]] | None:
        """None for an output that is no vector of classes, unless the user said that it is."""
        args = self._args
        is_asked, is_vector = args.top_k or args.labels or args.softmax, scores.squeeze().ndim == 1
        if is_asked and not is_vector:
            raise Error(
                f"the output {name!r} has the shape {scores.shape} for one sample, which is "
                "not a score for each class; keep the outputs with -o"
            )
        # A vector whose length follows the input is a signal, such as sound.
        if not (is_asked or (is_vector and scores.size in self._shape)):
            return None
        scores = scores.reshape(-1).astype(np.float64)
        if args.softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        order = np.argsort(-scores, kind="stable")[: args.top_k or _DEFAULT_COUNT].tolist()
        return [
            {"index": index, "label": self._label(index, len(scores)), "score": scores[index]}
            for index in order
        ]

    def _label(self, index: int, classes: int) -> str | None:
        if self._labels is None:
            return None
        spare = classes - len(self._labels)
        if spare != self._args.label_offset:
            raise Error(
                f"the model has {classes} classes, but {quoted(self._args.labels)} has "
                f"{len(self._labels)} labels; if the first label is for class {spare}, as after a "
                f"{'background class' if spare > 0 else 'heading'}, give --label-offset={spare}"
            )
        return self._labels[index - spare] if index >= spare else None
