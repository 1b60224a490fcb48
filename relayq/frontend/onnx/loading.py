"""Reading an ONNX file: the model, its tensors and the order of its nodes."""

from __future__ import annotations

import heapq
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from relayq.errors import Error
from relayq.ir import Array
from relayq.ir.types import DTYPES, require

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    """A model, and the file that it came from."""

    model: ModelProto
    path: Path | None

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return _dense(self.array(tensor.values), self.array(tensor.indices), tensor.dims)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external_data(tensor)
            tensor = TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
            )
        try:
            array = onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as problem:
            raise Error(f"the tensor {tensor.name!r} is damaged: {problem}") from None
        return array.astype(np.float32) if tensor.data_type == TensorProto.BFLOAT16 else array

    def _external_data(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        where = f"the tensor {tensor.name!r} is stored in {location!r}"
        if self.path is None:
            raise Error(f"{where}: pass the model's path, so that this file can be found")
        try:
            file = (self.path.parent / location).resolve()
            # A download cache links the model and its data into one other folder.
            folders = (self.path.parent.resolve(), self.path.resolve().parent)
            inside = any(map(file.is_relative_to, folders))
            require(inside, f"{where}, which is outside the model's folder; move it there")
            offset, available = int(entries.get("offset", 0)), file.stat().st_size
            length = int(entries.get("length", available - offset))
            with file.open("rb") as stream:
                _refuse_pointer(stream.read(len(_LFS_POINTER)), str(file))
                whole = offset >= 0 and 0 <= length <= available - offset
                require(whole, f"{where}, which is truncated; copy or download it again")
                stream.seek(offset)
                return bytes(stream.read(length))
        except (OSError, ValueError) as problem:
            raise Error(f"{where}, which cannot be read: {problem}") from None


def load(model: object) -> Source:
    if isinstance(model, ModelProto):
        return Source(_checked(model, "the ModelProto"), None)
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(_parse(bytes(model), "the data"), None)
    if not isinstance(model, str | os.PathLike):
        raise Error(f"from_onnx takes a path, bytes or a ModelProto, not {type(model).__name__}")
    path = Path(model)
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as problem:
        reason = getattr(problem, "strerror", problem)
        raise Error(f"cannot read the model {str(path)!r}: {reason}") from None
    return Source(_parse(data, repr(str(path))), path)


def _refuse_pointer(data: bytes, what: str) -> None:
    if data.startswith(_LFS_POINTER):
        raise Error(f"{what} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _parse(data: bytes, what: str) -> ModelProto:
    _refuse_pointer(data, what)
    try:
        return _checked(ModelProto.FromString(data), what)
    except DecodeError:
        raise Error(f"{what} is truncated or is not ONNX; export or download it again") from None


def _checked(model: ModelProto, what: str) -> ModelProto:
    complete = model.graph.output and (model.opset_import or model.ir_version < 3)
    require(complete, f"{what} has no outputs or no opset: it is truncated or is not ONNX")
    nodes = all_nodes([*model.graph.node, *(n for f in model.functions for n in f.node)])
    names = (name for n in nodes for name in (n.op_type, n.name, *n.input, *n.output))
    # Protobuf gives bytes for a string that it cannot decode.
    require(all(isinstance(name, str) for name in names), f"{what} has names that are not UTF-8")
    return model


def _dense(values: Array, indices: Array, shape: Sequence[int]) -> Array:
    result = np.zeros(tuple(shape), values.dtype)
    flat = np.ravel_multi_index(tuple(indices.T), result.shape) if indices.ndim > 1 else indices
    result.flat[flat] = values
    return result


def dtype_name(element_type: int) -> str:
    """NumPy's name for an ONNX element type that the IR has. bfloat16 is held as float32."""
    if element_type == TensorProto.BFLOAT16:
        return "float32"
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name if known else "undefined"
    if name not in DTYPES:
        spelled = "string" if name == "object" else name
        raise Error(f"the element type {spelled} is not supported; use one of {', '.join(DTYPES)}")
    return name


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attr.g for attr in node.attribute if attr.HasField("g")]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of the graphs nested in them."""
    pending = list(nodes)
    for node in pending:
        yield node
        pending.extend(inner for graph in subgraphs(node) for inner in graph.node)


def reads(node: NodeProto) -> set[str]:
    """The names that a node takes from its graph, also through the graphs nested in it."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {name for step in graph.node for name in reads(step)}
        inner.update(output.name for output in graph.output)
        names |= inner.difference(
            (name for step in graph.node for name in step.output),
            (value.name for value in graph.input),
            (tensor.name for tensor in graph.initializer),
            (tensor.values.name for tensor in graph.sparse_initializer),
        )
    return names - {""}


def schedule(
    nodes: Sequence[NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[NodeProto]:
    """The nodes that the outputs need, each after its inputs and otherwise in the file's order."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            require(makers.setdefault(name, index) == index, f"two nodes write the tensor {name!r}")

    def makers_of(names: Iterable[str]) -> set[int]:
        for name in names:
            require(name in makers or name in given, f"nothing in the model gives {name!r} a value")
        return {makers[name] for name in names if name in makers}

    waits: dict[int, set[int]] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    pending = list(makers_of(list(outputs)))
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = makers_of(reads(nodes[index]))
            pending.extend(waits[index])
            for maker in waits[index]:
                readers[maker].append(index)
    ready = sorted(index for index, waiting in waits.items() if not waiting)
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waits[reader].remove(index)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if stuck := [index for index, waiting in waits.items() if waiting]:
        raise Error(f"the graph has a cycle at or before {nodes[min(stuck)].output[0]!r}")
    return order
