"""The values that options take, as `type=` functions for argparse."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError

from relayq.data.lines import unquoted


def positive(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,18}\s*", text) or not int(text):
        raise ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def numbers(text: str) -> list[float]:
    try:
        return [float(item) for item in _items(text, r"[,\s]+")]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers such as 0.5,0.4,0.5, not {text!r}") from None


def sizes(text: str) -> tuple[int, ...]:
    """`1,3,224,224`, `1x3x224x224` or `[1, 3, 224, 224]`."""
    try:
        return tuple(map(positive, _items(text, r"[,xX\s]+")))
    except ArgumentTypeError:
        raise ArgumentTypeError(f"expected sizes such as 224 or 240x320, not {text!r}") from None


def named_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, equals, shape = text.rpartition("=")
    try:
        return name if equals else None, sizes(shape)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"expected a shape such as data=1,3,8,8, not {text!r}") from None


def state_pair(text: str) -> tuple[str, str]:
    output, _, input = text.partition("=")
    if not (output and input) or output.count("*") > 1 or output.count("*") != input.count("*"):
        raise ArgumentTypeError(f"expected names such as hn=h or 'present.*=past.*', not {text!r}")
    return output, input


def _items(text: str, separator: str) -> list[str]:
    return re.split(separator, unquoted(text.strip()).strip("[](), "))


def nbytes(text: str) -> int:
    found = re.fullmatch(
        r"([1-9]\d{0,14}) ?(?:([KM])i?)?B?", text.strip(), re.ASCII | re.IGNORECASE
    )
    if not found:
        raise ArgumentTypeError(f"expected bytes, as in 65536, 64K or 1M, not {text!r}")
    return int(found[1]) << {"": 0, "K": 10, "M": 20}[(found[2] or "").upper()]
