"""Modules as `.rq` files."""

from __future__ import annotations

import functools
import os
import shutil

from relayq.backend.snapshots import note_file
from relayq.errors import Error
from relayq.host import file_kinds
from relayq.host.files import PathLike, atomic_write, open_input, quoted, read_all
from relayq.host.limits import require_memory
from relayq.host.system import IMPORTING
from relayq.ir import IRModule, require_module, verify
from relayq.ir.parser import parse_with_arrays
from relayq.ir.printer import text_and_arrays
from relayq.runtime import paging
from relayq.storage import container, parsed
from relayq.storage.checks import require_storable

__all__ = ["load", "save"]


def save(mod: IRModule, path: PathLike) -> None:
    """Write a module, with the weights that it holds, as one file that loads on any processor.

    For a front end's float module, save `relayq.transform.BindParams(params)(mod)`.
    """
    text, arrays = text_and_arrays(require_storable(verify(require_module(mod))))
    with atomic_write(path) as stream:
        container.write(stream, text, arrays)


def load(path: PathLike) -> IRModule:
    """Read what `save` wrote. Nothing in the file is executed."""
    with file_kinds.expecting(file_kinds.RELAYQ, path):
        contents = _contents(path)
        try:
            mod = _migrated(*_read(contents))
        except Error as problem:
            raise Error(f"cannot load the model {quoted(path)}: {problem}") from None
    if "main" in mod.functions:
        note_file(mod.main, container.digest_of(contents))
    return mod


def _contents(path: PathLike) -> container.Contents:
    """Only a copy is mapped: whoever changed the file would change the module, or crash us."""
    with open_input(path, "the model") as stream:
        size = os.fstat(stream.fileno()).st_size
        require_memory(size, f"the model {quoted(path)}")
        pages = paging.mapped(size, functools.partial(shutil.copyfileobj, stream))
        if pages is None and size:
            stream.seek(0)
        return read_all(stream) if pages is None else pages


def _read(contents: container.Contents) -> tuple[IRModule, int]:
    digest = container.digest_of(contents)
    with container.checked(contents):
        text, arrays, version = container.read(contents)
        is_long = len(text) >= parsed.LEAST_CHARACTERS
        if is_long and (mod := parsed.recall(digest, arrays)):
            return mod, version
        mod = require_storable(parse_with_arrays(text, arrays))
    if is_long:  # only now is the digest known to be this file's
        parsed.keep(digest, arrays, mod)
    return mod, version


def _migrated(saved: IRModule, version: int) -> IRModule:
    if version == container.VERSION:
        return saved
    with IMPORTING:
        from relayq.storage.migrations import from_version_1  # noqa: PLC0415 - of the quantizer
    return from_version_1(saved)
