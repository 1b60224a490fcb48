"""The PyTorch front end. PyTorch is loaded by the first call, not by this import.

`torch.export` traces the module, PyTorch's ONNX exporter translates the trace in memory, and the
ONNX front end imports that. Core ATen would need a second converter for each of its 193 operators,
and unrolls recurrent layers, which the quantizer needs whole. The exporter keeps those, and records
each node's module. Its optimizer is off, because it renames weights and our own passes follow.
"""

from typing import Any

from relayq.errors import Error, require_extra
from relayq.host import file_kinds
from relayq.ir import Array, IRModule


def from_pytorch(
    module: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None, allow_code: bool = False
) -> tuple[IRModule, dict[str, Array]]:
    """Import an `nn.Module`, an `ExportedProgram` or a `.pt2` file as a module and its weights.

    An `nn.Module` is traced in evaluation mode on `example_inputs`: a tensor, a tuple of
    arguments, a dict of keyword arguments, or a tuple that ends in such a dict.

    `dynamic_shapes` is that of `torch.export`, and takes names too: `{"x": {0: "batch"}}`.
    Without it, the first axis is dynamic where the module allows that; `{}` fixes every size.
    The model refuses sizes outside a `Dim`'s bounds, and any that the trace does not hold for.

    A file is read as data. `allow_code` lets it run code, as a pickle does: use that only for a
    file that is refused without it, and that you trust.
    """
    with file_kinds.expecting(file_kinds.PT2, module):
        require_extra("from_pytorch", "pytorch", "torch", "onnxscript")
        from relayq.frontend.pytorch import sources  # noqa: PLC0415 - it loads PyTorch

        if not sources.is_exported(module):
            return sources.import_module(module, example_inputs, dynamic_shapes)
        if example_inputs is not None or dynamic_shapes is not None:
            raise Error(
                "an exported program has its inputs and shapes already: leave out example_inputs "
                "and dynamic_shapes, or pass the nn.Module itself"
            )
        return sources.import_program(module, allow_code)
