"""What commands print, and the files that they write."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import relayq
from relayq.cli.destinations import SIGNATURE
from relayq.errors import Error
from relayq.host.files import atomic_write, quoted
from relayq.ir import IRModule
from relayq.report.text import printable

Writer = Callable[[IRModule, str], None]


class Result(NamedTuple):
    """A command's answer, for people and for `--json`."""

    text: str | None  # None if the command printed it as it came
    facts: dict[str, Any]


def tell(message: str) -> None:
    """Standard error takes all that is not the result."""
    print("relayq:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def as_json(facts: dict[str, Any]) -> str:
    return json.dumps(_plain(facts), allow_nan=False)


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def model_writer(path: str) -> Writer:
    """The suffix of the name chooses the format."""
    writers: dict[str, Writer] = {
        ".rq": relayq.save,
        ".onnx": relayq.export.to_onnx,
        ".dot": relayq.export.to_dot,
        ".txt": _write_text,
    }
    suffix = Path(path).suffix.lower()
    if suffix not in writers:
        raise Error(f"the name {quoted(path)} must end in one of {', '.join(writers)}")
    return writers[suffix]


def _write_text(mod: IRModule, path: str) -> None:
    with atomic_write(path) as stream:
        stream.write(f"# {SIGNATURE}\n{mod}".encode())
