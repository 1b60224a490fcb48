"""The main graph of a `.tflite` file, as plain data."""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tflite

from relayq.errors import Error
from relayq.frontend.tflite.sparse import densified
from relayq.host.files import quoted, read_bytes
from relayq.ir import Array
from relayq.ir.names import Names
from relayq.ir.types import DTYPES, require

_MAGIC = b"TFL3"
_MOST_RANK = 32


class Scales(NamedTuple):
    """A code `q` stands for `(q - zero_point) * scale`. Both broadcast against the tensor."""

    scale: Array
    zero_point: Array


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or else the schema's
    value: Array | None
    scales: Scales | None
    is_state: bool


class Operator(NamedTuple):
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]  # by the schema's names


class Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    set_up: list[Operator]  # what runs once, before the first call
    nested_kinds: list[str]  # of the operators in its branches and loops


def _names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


_OPERATORS, _OPTIONS, _TYPES = map(
    _names, (tflite.BuiltinOperator, tflite.BuiltinOptions, tflite.TensorType)
)


def load(model: object) -> Graph:
    if isinstance(model, bytes | bytearray | memoryview):
        data, what = bytes(model), "the data"
    elif isinstance(model, str | os.PathLike):
        data, what = read_bytes(model, "the model"), f"the model {quoted(model)}"
    else:
        raise Error(f"from_tflite takes a path or bytes, not {type(model).__name__}")
    require(data[4:8] == _MAGIC, f"{what} is not a TensorFlow Lite file, or is damaged")
    try:
        return _Reader(data).graph()
    # A flatbuffer has no checksum, and its accessors follow any offset.
    except (Error, struct.error, ValueError, TypeError, LookupError, AttributeError) as problem:
        reason = problem if isinstance(problem, Error) else "an offset leads astray"
        raise Error(f"{what} is truncated or damaged: {reason}") from None


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._model = data, tflite.Model.GetRootAs(data)
        self._names = Names()

    def graph(self, number: int = 0) -> Graph:
        graph = self._item(self._model, "Subgraphs", number)
        self._tensors = list(map(self._tensor, self._items(graph, "Tensors")))
        operators = []
        for table in self._items(graph, "Operators"):
            operators.append(operator := self._operator(table))
            if operator.kind == "DENSIFY":  # its input was, as it was read
                (source,), (result,) = operators.pop()[1:3]
                whole = result._replace(value=source and source.value)
                self._tensors[table.Outputs(0)] = whole
        ends = self._some(graph, "Inputs"), self._some(graph, "Outputs")
        called = {x.options["InitSubgraphIndex"] for x in operators if x.kind == "CALL_ONCE"}
        require(not (number and called) and 0 not in called, "its set-up has a set-up")
        set_up = [x for each in sorted(called) for x in self.graph(each).operators]
        main = [x for x in operators if x.kind != "CALL_ONCE"]
        return Graph(*ends, main, set_up, self._nested_kinds(main))

    def _nested_kinds(self, operators: Sequence[Operator]) -> list[str]:
        """The operators in the branches and the loop bodies that these call, at any depth."""
        pending, seen, kinds = [x.options for x in operators], set[int](), []
        for options in pending:
            called = {value for key, value in options.items() if key.endswith("SubgraphIndex")}
            for number in called - seen:
                seen.add(number)
                for table in self._items(self._item(self._model, "Subgraphs", number), "Operators"):
                    kinds.append(self._kind(table))
                    pending.append(_options(table))
        return kinds

    def _tensor(self, tensor: Any) -> Tensor:
        name = self._names.fresh((tensor.Name() or b"tensor").decode(errors="replace"))
        shape, dtype = tuple(_vector(tensor, "Shape").tolist()), _TYPES.get(tensor.Type(), "?")
        require(len(shape) <= _MOST_RANK and min(shape, default=0) >= 0, f"{name!r} has no shape")
        dtype = dtype.lower()
        value = self._value(name, tensor, shape, dtype) if dtype in (*DTYPES, "int4") else None
        dtype = dtype if value is None else value.dtype.name
        scales = _scales(name, tensor.Quantization(), shape, dtype)
        return Tensor(name, shape, dtype, value, scales, tensor.IsVariable())

    def _value(self, name: str, tensor: Any, shape: Sequence[int], dtype: str) -> Array | None:
        buffer, count = self._item(self._model, "Buffers", tensor.Buffer()), math.prod(shape)
        raw = _vector(buffer, "Data")
        if buffer.Offset() > 1:  # a large file has its weights after the flatbuffer
            raw = np.frombuffer(self._data[buffer.Offset() :][: buffer.Size()], np.uint8)
        elif not raw.size and count:
            return None
        if tensor.Sparsity() is not None:
            return densified(np.frombuffer(raw, dtype), tensor.Sparsity(), shape)
        if dtype == "int4":
            pairs = raw.view(np.int8)
            raw, dtype = (np.stack([pairs << 4, pairs], 1).ravel() >> 4)[:count], "int8"
        fits = raw.nbytes == count * np.dtype(dtype).itemsize
        require(fits, f"the data of {name!r} does not fill its shape")
        values = np.frombuffer(raw, "uint8" if dtype == "bool" else dtype)
        return values.astype(dtype).reshape(shape)

    def _kind(self, operator: Any) -> str:
        code = self._item(self._model, "OperatorCodes", operator.OpcodeIndex())
        kind = _OPERATORS.get(code.BuiltinCode(), f"operator {code.BuiltinCode()}")
        if kind == "CUSTOM":
            return f"the custom {(code.CustomCode() or b'').decode(errors='replace')!a}"
        return kind

    def _operator(self, operator: Any) -> Operator:
        indices = _vector(operator, "Inputs").tolist()
        inputs = [None if index == -1 else self._at(index) for index in indices]
        options = _options(operator) or {"Custom": _vector(operator, "CustomOptions").tobytes()}
        return Operator(self._kind(operator), inputs, self._some(operator, "Outputs"), options)

    def _some(self, table: Any, field: str) -> list[Tensor]:
        return list(map(self._at, _vector(table, field).tolist()))

    def _at(self, index: int) -> Tensor:
        require(0 <= index < len(self._tensors), f"there is no tensor {index}")
        return self._tensors[index]

    def _item(self, table: Any, field: str, index: int) -> Any:
        require(index < getattr(table, f"{field}Length")(), f"it has no {field}[{index}]")
        return getattr(table, field)(index)

    def _items(self, table: Any, field: str) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        require(count <= len(self._data) // 4, f"it cannot hold {count:,} {field}")
        return list(map(getattr(table, field), range(count)))


def _vector(table: Any, field: str) -> Array:
    found = getattr(table, f"{field}AsNumpy")()
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.uint8)


def _scales(name: str, quantization: Any, shape: tuple[int, ...], dtype: str) -> Scales | None:
    if quantization is None or "int" not in dtype or not quantization.ScaleLength():
        return None
    scale, zero_point = _vector(quantization, "Scale"), _vector(quantization, "ZeroPoint")
    zero_point = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape)
    require(bool(np.isfinite(scale).all() and (scale >= 0).all()), f"{name!r} has no sound scale")
    if dtype in DTYPES:
        require((zero_point.astype(dtype) == zero_point).all(), f"{name!r} has no such zero point")
        zero_point = zero_point.astype(dtype)
    along: tuple[int, ...] = ()
    if scale.size > 1:
        # Old converters gave a depthwise layer's bias the axis of its weights.
        axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
        require(axis >= 0 and shape[axis] == scale.size, f"the scales of {name!r} do not fit it")
        along = (-1, *[1] * (len(shape) - 1 - axis))
    return Scales(scale.reshape(along).copy(), zero_point.reshape(along).copy())


def _options(operator: Any) -> dict[str, Any]:
    table, name = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "")
    if table is None or not hasattr(tflite, name):
        return {}
    options = getattr(tflite, name)()
    options.Init(table.Bytes, table.Pos)
    members = set(dir(options))
    plumbing = r"_.*|Init|GetRootAs.*|.*(Identifier|AsNumpy|Length|IsNone)"
    return {
        field: _vector(options, field).tolist()
        if f"{field}AsNumpy" in members
        else getattr(options, field)()
        for field in members
        if not re.fullmatch(plumbing, field)
    }
