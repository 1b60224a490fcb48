"""What `from_pytorch` takes: a live module, an exported program or its file."""

import copy
import os
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import OptimizedModule

from relayq.errors import AccuracyWarning, Error
from relayq.frontend.pytorch import sizes
from relayq.frontend.pytorch.arguments import Arguments, Flattened
from relayq.frontend.pytorch.assumptions import Assumption, find_assumptions
from relayq.frontend.pytorch.conversion import Imported, convert
from relayq.frontend.pytorch.tracing import explained, tracing
from relayq.runtime.files import open_input, quoted


def is_exported(source: Any) -> bool:
    return isinstance(source, torch.export.ExportedProgram | str | os.PathLike)


def load(path: str | os.PathLike[str]) -> Any:
    where = quoted(path)
    with open_input(path, "the model") as file:
        try:
            members = zipfile.ZipFile(file).namelist()
        except (ValueError, zipfile.BadZipFile):
            members = []
        if not any(name.endswith(("archive_format", "_program.json")) for name in members):
            raise Error(
                f"{where} is truncated, or was not written by torch.export.save; for a "
                "checkpoint, load it into its nn.Module and pass that with example inputs"
            )
        file.seek(0)
        with tracing(), explained(f"PyTorch cannot load {where}"):
            return torch.export.load(file)


def import_program(program: Any) -> Imported:
    with tracing():
        return convert(program)


def import_module(module: Any, example_inputs: Any, dynamic_shapes: Any) -> Imported:
    # These wrappers add a level to every name, and nothing to the meaning.
    while isinstance(module, torch.nn.DataParallel | OptimizedModule):
        module = module._orig_mod if isinstance(module, OptimizedModule) else module.module
    _require_traceable(module)
    arguments = Arguments(module, example_inputs)
    flattened = Flattened(_for_inference(module), arguments)
    if dynamic_shapes is None:
        return _with_free_batch(flattened)
    imported, assumptions = _trace(flattened, sizes.requested(arguments, dynamic_shapes))
    if branches := [str(assumption) for assumption in assumptions if assumption.is_branch]:
        message = (
            f"the trace of this module holds only where {'; '.join(branches[:3])}. Other sizes "
            "take the same branch: fix the size, or bound it with torch.export.Dim"
        )
        warnings.warn(message, AccuracyWarning, stacklevel=3)
    return imported


def _with_free_batch(flattened: Flattened) -> Imported:
    """Nobody asked for a dynamic batch, so any doubt about it settles for the example's size."""
    tensors = flattened.arguments.tensors
    if any(axes := sizes.batch_axes(tensors)):
        try:
            imported, assumptions = _trace(flattened, axes)
            if not any(assumption.limits_batch for assumption in assumptions):
                return imported
        except Error:
            pass
    return _trace(flattened, [{} for _ in tensors])[0]


def _trace(flattened: Flattened, axes: Sequence[sizes.Axes]) -> tuple[Imported, list[Assumption]]:
    flattened.equal_axes = sizes.with_one_name(axes)
    hints = [{index: axis.hint for index, axis in entry.items()} for entry in axes]
    # Some operators take a short cut for a batch of one, which would not hold for others.
    examples = [
        torch.cat([tensor, tensor]) if 0 in entry and len(tensor) == 1 else tensor
        for tensor, entry in zip(flattened.arguments.tensors, axes, strict=True)
    ]
    with tracing():
        with explained(f"torch.export cannot trace {type(flattened.module).__name__}"):
            program = torch.export.export(flattened, (examples,), dynamic_shapes=(hints,))
        imported = convert(program, flattened.arguments.names, axes, root=Flattened.ROOT)
        return imported, find_assumptions(program, axes)


def _require_traceable(module: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise Error("torch.export cannot trace TorchScript: pass the nn.Module that it came from")
    if not isinstance(module, torch.nn.Module):
        hint = "; load a state dict into its module first" if isinstance(module, dict) else ""
        raise Error(
            "from_pytorch takes an nn.Module, an ExportedProgram or the path of a .pt2 file, "
            f"not {type(module).__name__}{hint}"
        )
    for name, weight in module.named_parameters():
        if torch.nn.parameter.is_lazy(weight) or weight.is_meta:
            raise Error(f"the parameter {name!r} has no values: load or initialize it first")


def _for_inference(module: Any) -> Any:
    """The module in evaluation mode and without bfloat16: a copy, if that is a change."""
    parts = list(module.modules())
    narrow = any(t.dtype == torch.bfloat16 for t in (*module.parameters(), *module.buffers()))
    # What `ExportedProgram.module()` gives has its mode traced in, and refuses `eval`.
    training = any(part.training for part in parts) and not hasattr(module, "range_constraints")
    if not (narrow or training):
        return module
    # Computed tensors, such as the weights of `weight_norm`, refuse to be copied.
    values = (value for part in parts for value in vars(part).values())
    shared = {id(value): value for value in values if torch.is_tensor(value) and not value.is_leaf}
    with explained("the module cannot be copied; call .eval() and .float() on it yourself"):
        module = copy.deepcopy(module, shared)
    if training:
        module.eval()
    return module.float() if narrow else module
