"""Modules as `.rq` files."""

from __future__ import annotations

from relayq.errors import Error
from relayq.ir import IRModule, require_module, verify
from relayq.ir.parser import parse_with_arrays
from relayq.ir.printer import text_and_arrays
from relayq.runtime.files import PathLike, atomic_write, quoted, read_bytes
from relayq.storage import container
from relayq.storage.checks import require_storable
from relayq.storage.migrations import migrated

__all__ = ["load", "save"]


def save(mod: IRModule, path: PathLike) -> None:
    """Write a module, with the weights that it holds, as one file that loads on any processor."""
    text, arrays = text_and_arrays(require_storable(verify(require_module(mod))))
    with atomic_write(path) as stream:
        container.write(stream, text, arrays)


def load(path: PathLike) -> IRModule:
    """Read what `save` wrote. Nothing in the file is executed."""
    contents = read_bytes(path, "the model")
    try:
        text, arrays, version = container.read(contents)
        return migrated(require_storable(parse_with_arrays(text, arrays)), version)
    except Error as problem:
        raise Error(f"cannot load the model {quoted(path)}: {problem}") from None
