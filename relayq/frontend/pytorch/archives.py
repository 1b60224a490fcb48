"""Reading a `.pt2` file as data.

`torch.export.load` unpickles, imports modules and loads libraries that a file names, so it is
called only if the user allows that. Otherwise the program and its tensors alone are read: never
the sample inputs or an AOTInductor library. Guards are parsed and not run, and pickled weights in
older layouts go through `torch.load(weights_only=True)`. That refuses a pickled tensor subclass or
object, a custom operator, a size that is not arithmetic, and a name with a quote in it.
"""

import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from relayq.errors import Error
from relayq.frontend.pytorch import internals
from relayq.frontend.pytorch.screening import MayRunCode, plain_name, screened
from relayq.frontend.pytorch.tracing import explained
from relayq.host.files import open_input, quoted

_PROGRAM, _OLD_PROGRAM = "models/model.json", "serialized_exported_program.json"


def load(path: str | os.PathLike[str], allow_code: bool) -> tuple[Any, list[str]]:
    """The exported program, and the text of its guards."""
    where = quoted(path)
    with open_input(path, "the model") as file:
        members = _members(file)
        if _PROGRAM not in members and _OLD_PROGRAM not in members:
            raise Error(f"{where} is truncated, or was not written by torch.export.save")
        with explained(f"PyTorch cannot load {where}"):
            if allow_code:
                file.seek(0)
                program = torch.export.load(file)
                return program, internals.guard_texts(program)
            try:
                return _read(members)
            except MayRunCode as problem:
                raise Error(
                    f"{where} has {problem}, and reading that could run code. If you trust the "
                    "file, pass allow_code=True, or --allow-code on the command line"
                ) from None


def _members(file: IO[bytes]) -> dict[str, Callable[[], bytes]]:
    """What reads each member, by its path below the one folder that an archive has."""
    try:
        archive = zipfile.ZipFile(file)
    except (ValueError, NotImplementedError, zipfile.BadZipFile):
        return {}
    return {name.split("/", 1)[-1]: lambda n=name: archive.read(n) for name in archive.namelist()}  # type: ignore[misc]


def _read(members: Mapping[str, Callable[[], bytes]]) -> tuple[Any, list[str]]:
    if _PROGRAM in members:
        description = json.loads(members[_PROGRAM]())
        tensors = [_tensors(members, kind) for kind in ("weights", "constants")]
    else:
        description = json.loads(members[_OLD_PROGRAM]())
        names = (f"serialized_{kind}.pt" for kind in ("state_dict", "constants"))
        tensors = [_unpickled(members[name](), name) for name in names]
    # Guards are Python. PyTorch never sees them, and we only parse them.
    guards = list(map(str, description.pop("guards_code", [])))
    weights, constants = ({plain_name(k): v for k, v in named.items()} for named in tensors)
    return internals.deserialize(screened(description), weights, constants), guards


def _tensors(members: Mapping[str, Callable[[], bytes]], kind: str) -> dict[str, Any]:
    if (old := f"data/{kind}/model.pt") in members:
        return _unpickled(members[old](), old)
    entries = json.loads(members[f"data/{kind}/model_{kind}_config.json"]())["config"]
    tensors, stored = {}, {}
    for name, entry in entries.items():
        if entry["use_pickle"]:
            raise MayRunCode(f"a pickled object, {name!r}")
        member, layout = f"data/{kind}/{entry['path_name']}", entry["tensor_meta"]
        if member not in stored:  # tied weights share one
            stored[member] = bytearray(members[member]())
        tensor = _tensor(name, stored[member], layout)
        tensors[name] = torch.nn.Parameter(tensor, False) if entry["is_param"] else tensor
    return tensors


def _tensor(name: str, data: bytearray, layout: Mapping[str, Any]) -> Any:
    dtype = internals.serialized_dtype(layout["dtype"])
    shape, strides = ([size["as_int"] for size in layout[key]] for key in ("sizes", "strides"))
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    if not data:
        raise Error(f"the tensor {name!r} was saved without its values")
    flat = torch.frombuffer(data, dtype=dtype)
    return flat.as_strided(shape, strides, layout["storage_offset"]["as_int"])


def _unpickled(data: bytes, member: str) -> dict[str, Any]:
    """Older files pickle their tensors. `weights_only` rebuilds those, and calls nothing else."""
    try:
        found = torch.load(io.BytesIO(data), "cpu", weights_only=True) if data else {}
    except Exception:  # whatever stops it, the cause is in the file
        found = None
    if not isinstance(found, dict) or not all(map(torch.is_tensor, found.values())):
        raise MayRunCode(f"a pickle of more than tensors, {member!r}")
    return found
