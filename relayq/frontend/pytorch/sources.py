"""What `from_pytorch` takes: a live module, an exported program or its file."""

import contextlib
import copy
import os
from collections.abc import Sequence
from typing import Any

import torch

from relayq.errors import Error
from relayq.frontend.pytorch import archives, fake_quantize, internals, sizes
from relayq.frontend.pytorch.arguments import Arguments, Flattened
from relayq.frontend.pytorch.assumptions import find_conditions
from relayq.frontend.pytorch.branches import idle_guards
from relayq.frontend.pytorch.conversion import Imported, convert
from relayq.frontend.pytorch.tracing import explained, tracing
from relayq.ir import Condition, Node, check_conditions

# A batch is left dynamic if the trace holds at these sizes: every small one, and some large ones.
_BATCHES = (*range(1, 66), 127, 128, 255, 256, 1023, 1024, 4095, 4096)


def is_exported(source: Any) -> bool:
    return isinstance(source, torch.export.ExportedProgram | str | os.PathLike)


def import_program(source: Any, allow_code: bool) -> Imported:
    with tracing():
        if isinstance(source, str | os.PathLike):
            program, guard_texts = archives.load(source, allow_code)
        else:
            program, guard_texts = source, internals.guard_texts(source)
        if (size := sizes.dynamic_size(program)) is not None:
            internals.mend_derived_sizes(size)
        imported = convert(program)
        return _guarded(imported, find_conditions(program, _inputs(imported), (), guard_texts))


def import_module(
    module: Any, example_inputs: Any, dynamic_shapes: Any, inner: str = ""
) -> Imported:
    """Layers are named as the child `inner` names them."""
    module = internals.unwrapped(module)
    _require_traceable(module)
    arguments = Arguments(module, example_inputs)
    flattened = Flattened(for_inference(module), arguments, inner)
    if dynamic_shapes is None:
        if axes := sizes.ragged_axes(module, arguments):
            with contextlib.suppress(Error):
                return _guarded(*_trace(flattened, axes))
        return _with_free_batch(flattened)
    return _guarded(*_trace(flattened, sizes.requested(arguments, dynamic_shapes)))


def _with_free_batch(flattened: Flattened) -> Imported:
    """Nobody asked for a dynamic batch, so any doubt about it settles for the example's size."""
    tensors = flattened.arguments.tensors
    axes = sizes.batch_axes(tensors)
    if example := [len(tensor) for tensor, entry in zip(tensors, axes, strict=True) if entry]:
        with contextlib.suppress(Error):
            imported, conditions = _trace(flattened, axes)
            check_conditions(imported[0].main.conditions, {sizes.BATCH: example[0]})
            for batch in (example[0], *_BATCHES):
                check_conditions(conditions, {sizes.BATCH: batch})
            # A batch of one is traced as two, and the module may have fixed it at that.
            pairs = zip(_inputs(imported), axes, strict=True)
            if example[0] != 1 or all(node.shape[0] != 2 for node, entry in pairs if entry):
                return _guarded(imported, conditions)
    return _trace(flattened, [{} for _ in tensors])[0]


def _trace(flattened: Flattened, axes: Sequence[sizes.Axes]) -> tuple[Imported, list[Condition]]:
    flattened.equal_axes = sizes.with_one_name(axes)
    hints = [{index: axis.hint for index, axis in entry.items()} for entry in axes]
    # Some operators take a short cut for a batch of one, which would not hold for others.
    examples = [
        torch.cat([tensor, tensor]) if 0 in entry and len(tensor) == 1 else tensor
        for tensor, entry in zip(flattened.arguments.tensors, axes, strict=True)
    ]

    def trace() -> Any:
        return torch.export.export(flattened, (examples,), dynamic_shapes=(hints,))

    with tracing():
        named = flattened.get_submodule(flattened.root)
        with explained(f"torch.export cannot trace {type(named).__name__}"):
            program = trace()
        _require_plain_memory(program, flattened.arguments.views)
        idle = idle_guards(program, trace)
        fake_quantize.round_layer_inputs(program)
        imported = convert(program, flattened.arguments.names, axes, root=flattened.root)
        return imported, find_conditions(program, _inputs(imported), axes, idle=idle)


def _inputs(imported: Imported) -> list[Node]:
    mod, params = imported
    return [node for node in mod.main.params if node.label not in params]


def _guarded(imported: Imported, conditions: Sequence[Condition]) -> Imported:
    mod, params = imported
    return mod.with_main(mod.main.with_conditions([*conditions, *mod.main.conditions])), params


def _require_plain_memory(program: Any, views: Sequence[str]) -> None:
    if views and any("as_strided" in str(node.target) for node in program.graph.nodes):
        raise Error(
            f"the module uses as_strided, and the example of {views[0]!r} is a view, whose layout "
            "a built model cannot see: pass a contiguous copy"
        )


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


def for_inference(module: Any) -> Any:
    """In evaluation mode, with frozen scales and no bfloat16: a copy, if that is a change."""
    parts = list(module.modules())
    narrow = any(t.dtype == torch.bfloat16 for t in (*module.parameters(), *module.buffers()))
    # What `ExportedProgram.module()` gives has its mode traced in, and refuses `eval`.
    training = any(part.training for part in parts) and not hasattr(module, "range_constraints")
    observes = any(map(fake_quantize.is_quantizer, parts))
    if not (narrow or training or observes):
        return module
    # Computed tensors, such as the weights of `weight_norm`, refuse to be copied.
    values = (value for part in parts for value in vars(part).values())
    shared = {id(value): value for value in values if torch.is_tensor(value) and not value.is_leaf}
    with explained("the module cannot be copied; call .eval() and .float() on it yourself"):
        module = copy.deepcopy(module, shared)
    if training:
        module.eval()
    module = module.float() if narrow else module
    if observes:
        fake_quantize.freeze(module)
    return module
