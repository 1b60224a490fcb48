"""The types of a model's inputs, from the caller and else from the graph."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from relayq.errors import Error, listed, suggest
from relayq.frontend.builder import Builder
from relayq.frontend.mxnet.graph import Operation
from relayq.frontend.mxnet.registry import Ints, learned_inputs, read_attribute
from relayq.frontend.mxnet.sources import Source
from relayq.ir import TensorType
from relayq.ir.types import require

Sizes = tuple[int | str | None, ...]

# What models put between an input and their first layer, and that leaves its shape as it is.
_KEEP_SHAPE = (
    "BatchNorm", "BatchNorm_v1", "BlockGrad", "Cast", "Dropout", "_copy", "_div_scalar",
    "_minus_scalar", "_mul_scalar", "_plus_scalar", "amp_cast", "broadcast_add", "broadcast_div",
    "broadcast_mul", "broadcast_sub", "identity",
)  # fmt: skip
_SPACE = ("depth", "height", "width")


def checked_shapes(shape: Any) -> dict[str, Sizes]:
    named = isinstance(shape, Mapping) and all(isinstance(name, str) for name in shape)
    example = "{'data': (1, 3, 224, 224)}"
    require(named or shape is None, f"`shape` is a dict such as {example}, not {shape!r}")
    checked = {}
    for name, sizes in (shape or {}).items():
        try:
            require(not isinstance(sizes, str), "a name is not a shape")
            checked[name] = tuple(map(_size, sizes))
        except (Error, TypeError):
            expected = "a sequence of positive sizes, names of symbolic sizes, or None"
            raise Error(f"the shape of {name!r} must be {expected}, not {sizes!r}") from None
    return checked


def _size(size: Any) -> int | str | None:
    if size is None or isinstance(size, str):
        return size
    require(operator.index(size) >= -1, "a size is negative")
    return operator.index(size) if size > 0 else None  # MXNet writes 0 or -1 for unknown


def input_types(
    source: Source, shapes: Mapping[str, Sizes], dtype: Any, builder: Builder
) -> dict[str, TensorType]:
    """The inputs that `shapes` names, in its order, and then the others."""
    variables = {op.name: op for op in source.graph.operations if op.is_variable}
    free = [name for name in variables if name not in source.weights]
    dtypes = dtype if isinstance(dtype, Mapping) else dict.fromkeys(free, dtype)
    _require_weights(source, set(free).difference(shapes))
    for argument, names in (("shape", shapes), ("dtype", dtypes)):
        for name in names:
            known = name in variables or name in source.graph.unused
            problem = f"`{argument}` names {name!r}, but the model's inputs are {free}"
            require(known, problem + suggest(name, free))
    final = {name: sizes for name, sizes in shapes.items() if name in variables}
    batch = "batch" if len(free) == 1 else None  # nothing says that two inputs' batches are equal
    final |= {n: _own_shape(variables[n], source, batch) for n in free if n not in final}
    return {
        name: TensorType(sizes, dtypes.get(name, "float32"))
        for name, sizes in builder.input_shapes(final).items()
    }


def _require_weights(source: Source, unexplained: set[str]) -> None:
    layers = (op for op in source.graph.operations if not op.is_variable)
    learned = (value.name for op in layers for value in learned_inputs(op) if value.is_variable)
    missing = list(dict.fromkeys(name for name in learned if name in unexplained))
    if not missing:
        return
    if not source.weights:
        advice = "pass them, or their .params file, as arg_params"
    elif all("." in name for name in source.weights):
        advice = "the names are those of save_parameters: write the files with block.export"
    else:
        advice = "check that they belong to this symbol, and that aux_params are among them"
    raise Error(f"the parameters lack {listed(missing, 5)}; {advice}")


def _own_shape(variable: Operation, source: Source, batch: str | None) -> Sizes:
    """A recorded shape may be stale, so a convolution, which takes any size, overrules it."""
    layer, weight = _first_layer(variable, source)
    recorded = read_attribute("__shape__", variable.attrs.get("__shape__", ""), Ints)
    if layer.op in ("Convolution", "Convolution_v1", "Deconvolution") and 3 <= len(weight) <= 5:
        groups = read_attribute("num_group", layer.attrs.get("num_group", "1"), int)
        channels = weight[0] if layer.op == "Deconvolution" else weight[1] * groups
        space = [f"{variable.name}_{axis}" for axis in _SPACE[2 - len(weight) :]]
        last = layer.attrs.get("layout", "").endswith("C")
        return (batch, *space, weight[-1] * groups) if last else (batch, channels, *space)
    if recorded:
        return tuple(map(_size, recorded))
    if layer.op == "FullyConnected" and len(weight) == 2:
        return batch, weight[1]
    if layer.op == "Embedding":
        return None, None
    name = variable.name
    raise Error(
        f"the graph does not give the shape of {name!r}: pass shape={{{name!r}: (...)}} if it "
        "is an input, and check the parameters if it is a weight"
    )


def _first_layer(variable: Operation, source: Source) -> tuple[Operation, tuple[int, ...]]:
    """The first reader that has a weight, and its shape; failing that, the variable itself."""
    readers = defaultdict(list)
    for operation in source.graph.operations:
        for value in operation.inputs[:1]:
            readers[value.operation].append(operation)
    pending = list(readers[variable])
    for reader in pending:
        if reader.op in _KEEP_SHAPE:
            pending += readers[reader]
        elif reader.inputs[1:] and (name := reader.inputs[1].operation.name) in source.weights:
            return reader, source.weights[name].shape
    return variable, ()
