"""A model's graph and weights, from files or from MXNet's own objects."""

import importlib
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from relayq.errors import Error
from relayq.frontend.mxnet.arrays import read_arrays
from relayq.frontend.mxnet.graph import Graph, read_graph
from relayq.host.files import quoted, read_bytes
from relayq.ir import Array
from relayq.ir.types import require
from relayq.runtime.feeds import as_array

T = TypeVar("T")
Parameters: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None
_ACCEPTED = "a Gluon block, a Symbol or the path of a -symbol.json file"


@dataclass(frozen=True)
class Source:
    graph: Graph
    weights: Mapping[str, Array]


def load(model: Any, input_names: Sequence[str], *given: Parameters) -> Source:
    """`input_names` are for a block, which has no names of its own for its arguments."""
    stores = [store for store in given if store is not None]
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        require(path.suffix != ".params", f"give the -symbol.json file, and arg_params='{path}'")
        graph = _read_file(path, read_graph, "symbol")
        return Source(graph, _weights(stores or _only_checkpoint(path)))
    mxnet = _import_mxnet(model)
    if isinstance(model, mxnet.sym.Symbol):
        return Source(read_graph(model.tojson()), _weights(stores))
    require(isinstance(model, mxnet.gluon.Block), f"expected {_ACCEPTED}, not {_kind(model)}")
    require(not stores, "a Gluon block has its own parameters: leave out arg_params and aux_params")
    graph = read_graph(_trace(mxnet, model, input_names or _input_names(model)).tojson())
    read = {operation.name for operation in graph.operations if operation.is_variable}
    parameters = model.collect_params().values()
    return Source(graph, {p.name: _block_weight(p) for p in parameters if p.name in read})


def _kind(value: Any) -> str:
    return type(value).__name__


def _read_file(path: Path, read: Callable[[bytes], T], kind: str) -> T:
    data = read_bytes(path, what := f"the MXNet {kind} file")
    try:
        return read(data)
    except Error as problem:
        raise Error(f"cannot read {what} {quoted(path)}: {problem}") from None


def checkpoints_beside(symbol: Path) -> list[Path]:
    pattern = re.escape(re.sub(r"(?i)(-symbol)?\.json$", "", symbol.name)) + r"-\d+\.params"
    return sorted(path for path in symbol.parent.iterdir() if re.fullmatch(pattern, path.name))


def _only_checkpoint(symbol: Path) -> list[Path]:
    found = checkpoints_beside(symbol)
    names = ", ".join(path.name for path in found)
    require(len(found) < 2, f"'{symbol}' has several checkpoints; give one as arg_params: {names}")
    return found


def _weights(stores: Sequence[Parameters]) -> dict[str, Array]:
    weights = {}
    for store in stores:
        if isinstance(store, str | os.PathLike):
            store = _read_file(Path(store), _named_arrays, "parameter")
        if not isinstance(store, Mapping):
            raise Error(f"parameters are a dict of arrays or a file's path, not {_kind(store)}")
        for name, value in store.items():
            try:
                weights[re.sub("^(arg|aux):", "", name)] = as_array(value)
            except (TypeError, ValueError) as problem:
                raise Error(f"the parameter {name!r} is not a named array: {problem}") from None
    return weights


def _named_arrays(data: bytes) -> dict[str, Array]:
    arrays, names = read_arrays(data)
    require(len(names) == len(arrays), "its arrays have no names: save a dict, not a list")
    require(len(set(names)) == len(names), "two of its arrays have the same name")
    return {name: array for name, array in zip(names, arrays, strict=True) if array is not None}


def _import_mxnet(model: Any) -> Any:
    try:
        importlib.import_module("mxnet.gluon")  # any folder named mxnet imports, but has no gluon
        return importlib.import_module("mxnet")
    except (ImportError, AttributeError, OSError) as problem:  # absent, NumPy too new, no libgomp
        raise Error(
            f"expected {_ACCEPTED}, and got {_kind(model)}. Blocks and symbols need MXNet, "
            f"which does not load ({problem}): pip install 'relayq[mxnet]'"
        ) from None


def _input_names(block: Any) -> list[str]:
    """As `export` names them, unless the block came from a symbol."""
    if not hasattr(block, "hybrid_forward"):
        return ["data"]
    if block._cached_graph:
        return [variable.name for variable in block._cached_graph[0]]
    _, *arguments = inspect.signature(block.hybrid_forward).parameters.values()
    count = sum(
        a.kind is a.POSITIONAL_OR_KEYWORD and a.default is a.empty and not hasattr(block, a.name)
        for a in arguments[1:]
    )
    return [f"data{index}" for index in range(count + 1)] if count else ["data"]


def _trace(mxnet: Any, block: Any, names: Sequence[str]) -> Any:
    inputs = [mxnet.sym.var(name) for name in names]
    if mxnet.is_np_array():
        inputs = [variable.as_np_ndarray() for variable in inputs]
    try:
        with mxnet.name.NameManager():  # so that names do not depend on earlier calls
            pending = [block(*inputs)]
        outputs = []
        while pending:
            value = pending.pop()
            if isinstance(value, list | tuple):
                pending += reversed(value)
            else:
                outputs.append(value.as_nd_ndarray())
        return mxnet.sym.Group(outputs)
    except Exception as problem:  # the block is the user's code
        raise Error(
            f"cannot trace {_kind(block)} with the inputs {list(names)}: {problem}. It must be "
            "a block that can be hybridized, and `shape` must name its arguments in order"
        ) from problem


def _block_weight(parameter: Any) -> Array:
    try:
        return as_array(parameter.list_data()[0])
    except RuntimeError:  # MXNet's own errors are of this kind too
        raise Error(
            f"the parameter {parameter.name!r} has no value yet: load the block's parameters, "
            "or initialize it and call it once on a batch"
        ) from None
