"""Operators and the immutable, typed nodes that apply them."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relayq.errors import Error, suggest
from relayq.ir.dims import Dim, Shape
from relayq.ir.lazy import cached_property
from relayq.ir.types import Array, TensorType, Type, as_dtype, require

Attrs: TypeAlias = Mapping[str, Any]
Permutation: TypeAlias = tuple[int, ...]


class Fusion(enum.Enum):
    """How an operator shares a kernel with its neighbours."""

    OPAQUE = enum.auto()
    ELEMENTWISE = enum.auto()  # joins the kernel that made its input
    ANCHOR = enum.auto()  # its kernel can end in elementwise operators


class Role(enum.Enum):
    """What quantization does with an operator."""

    FLOAT = enum.auto()  # has no integer form
    LAYER = enum.auto()  # multiplies and accumulates: what `relayq.layers` lists
    SUM = enum.auto()  # adds or subtracts two tensors
    PRODUCT = enum.auto()  # multiplies two tensors element by element
    CLAMP = enum.auto()  # limits values, as a rescale does anyway
    SAME_SCALE = enum.auto()  # moves or picks values of its first input and changes none
    JOIN = enum.auto()  # moves values of all its inputs
    AVERAGE = enum.auto()
    POINTWISE = enum.auto()  # a function of one value, which a table can hold


class Origin(NamedTuple):
    """The operation of the source model that a node came from."""

    layer: str  # the name of its first output
    op: str  # its kind, as the source format spells it
    alias: str = ""  # its own name, where the format names operations apart from tensors


_OPS: dict[str, Op] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """All that the compiler knows of one operator. Calling it makes a node.

    `infer(*types, **attrs)` is the type rule; its keyword parameters declare the attributes.
    `evaluate(*arrays, **attrs)` is the meaning, in NumPy.
    """

    name: str
    infer: Callable[..., Type]
    evaluate: Callable[..., Any]
    fusion: Fusion = Fusion.OPAQUE
    quantization: Role = Role.FLOAT
    # Elementwise operators only: `formula(m, *values, **attrs)`, where `m` offers NumPy's
    # functions for arrays or for vector registers. Kernels and the interpreter share it.
    formula: Callable[..., Any] | None = None
    # The attributes that change when the data inputs and the result are all transposed by a
    # permutation; None from the call when the operator cannot work in that order.
    permute: Callable[[Node, Permutation], Attrs | None] | None = None
    # How many leading inputs `permute` counts as data; None for all.
    data_inputs: int | None = None
    # Whether each slice of the result along an axis depends only on that slice of the first input.
    # None is always safe: a batch that passes through the operator then runs whole, not in parts.
    keeps_apart: Callable[[Node, int], bool] | None = None
    macs: Callable[[Node], Dim] | None = None
    # Relay's name for a node, where it differs from the operator's: `nn.conv2d` for `nn.conv`.
    relay_name: Callable[[Node], str] | None = None
    # False when equal inputs can give different results, which forbids folding and merging.
    pure: bool = True
    # The operator whose attributes this one has too; `infer` takes them as `**attrs`.
    extends: Op | None = None

    def __post_init__(self) -> None:
        require(self.name not in _OPS, f"an operator named {self.name!r} exists already")
        _OPS[self.name] = self

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.infer).parameters.values()
        keywords = (p for p in parameters if p.kind is p.KEYWORD_ONLY)
        own = {p.name: p.default for p in keywords if p.default is not p.empty}
        return {**(self.extends.defaults if self.extends else {}), **own}

    def __call__(self, /, *inputs: Node, **attrs: Any) -> Node:
        return Node(self, inputs, {key: freeze(value) for key, value in attrs.items()})

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return lookup, (self.name,)


def lookup(name: str) -> Op:
    if name not in _OPS:
        raise Error(f"there is no operator {name!r}{suggest(name, _OPS)}")
    return _OPS[name]


def operators() -> tuple[Op, ...]:
    return tuple(_OPS.values())


def _operator(name: str, *, reflected: bool = False) -> Callable[[Node, Any], Node]:
    def apply(self: Node, other: Any) -> Node:
        operand = as_operand(other, self.dtype)
        return lookup(name)(*((operand, self) if reflected else (self, operand)))

    return apply


class Node:
    """One value of a graph. Nodes compare and hash by identity, so depth costs nothing.

    `name` is the source model's tensor that has this very value, and `origin` the source
    operation that the node helps to compute. Neither changes the meaning.
    """

    __slots__ = ("__weakref__", "attrs", "inputs", "name", "op", "origin", "type")
    __array_ufunc__ = None  # so that `array * node` reaches `__rmul__`

    op: Op
    inputs: tuple[Node, ...]
    attrs: Attrs
    type: Type
    name: str | None
    origin: Origin | None

    def __init__(
        self,
        op: Op,
        inputs: Iterable[Node],
        attrs: Attrs,
        name: str | None = None,
        origin: Origin | None = None,
        *,
        known_type: Type | None = None,
    ) -> None:
        assign = object.__setattr__
        assign(self, "op", op)
        assign(self, "inputs", tuple(inputs))
        assign(self, "attrs", MappingProxyType({**op.defaults, **attrs}))
        assign(self, "name", name)
        assign(self, "origin", origin)
        assign(self, "type", known_type or self._infer())

    def _infer(self) -> Type:
        for value in self.inputs:
            if not isinstance(value, Node):
                kind = type(value).__name__
                raise Error(f"{self.op.name} takes nodes, not {kind}: wrap it in relayq.const")
        types = [value.type for value in self.inputs]
        try:
            if self.op is not ITEM and not all(isinstance(t, TensorType) for t in types):
                raise Error("an input has several results: pick one with [index]")
            return self.op.infer(*types, **self.attrs)
        # Attributes come from users' files and text, so a rule can trip on any of them.
        except (Error, TypeError, ValueError, LookupError, ArithmeticError) as problem:
            where = f" at {self.label!r}" if self.name or self.origin else ""
            raise Error(f"{self.op.name}({', '.join(map(str, types))}){where}: {problem}") from None

    def __setattr__(self, key: str, value: object) -> None:
        raise AttributeError("nodes are immutable: use `replace`")

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.op, self.inputs, dict(self.attrs), self.name, self.origin)

    def replace(self, **changes: Any) -> Node:
        """A copy with other `op`, `inputs`, `attrs`, `name` or `origin`, typed afresh."""
        if changes.keys() <= {"name", "origin"}:
            changes["known_type"] = self.type
        meaning = {"op": self.op, "inputs": self.inputs, "attrs": self.attrs}
        return Node(**{**meaning, "name": self.name, "origin": self.origin, **changes})

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        if tuple(inputs) == self.inputs:
            return self
        # A type rule sees only types and attributes, and most rewrites change neither.
        alike = [getattr(x, "type", None) for x in inputs] == [x.type for x in self.inputs]
        kind = self.type if alike else None
        return Node(self.op, inputs, self.attrs, self.name, self.origin, known_type=kind)

    def with_attrs(self, **attrs: Any) -> Node:
        return self.replace(attrs={**self.attrs, **{k: freeze(v) for k, v in attrs.items()}})

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise Error(f"{self.label!r} has several results: pick one with [index]")
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def is_const(self) -> bool:
        return self.op is CONST

    @property
    def value(self) -> Array:
        """A constant's read-only array."""
        value: Array = self.attrs["value"]
        return value

    @property
    def label(self) -> str:
        """What to call this node when speaking to a user."""
        return self.name or (self.origin.layer if self.origin else self.op.name)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.label!r}: {self.type}>"

    def __getitem__(self, index: int) -> Node:
        if isinstance(self.type, tuple) and index >= len(self.type):
            raise IndexError(index)  # ends `values, indices = node`
        return ITEM(self, index=index)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)

    def __neg__(self) -> Node:
        return lookup("negative")(self)


def _restored(
    op: Op, inputs: Sequence[Node], attrs: Attrs, name: str | None, origin: Origin | None
) -> Node:
    """Arrays come out of a pickle writeable."""
    return Node(op, inputs, {key: freeze(value) for key, value in attrs.items()}, name, origin)


def freeze(value: Any) -> Any:
    """An attribute in its one immutable spelling."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            value = value.copy()
            value.flags.writeable = False
        return value
    if isinstance(value, np.generic):
        return value.item()
    return tuple(map(freeze, value)) if isinstance(value, (list, tuple, range)) else value


def _item_type(results: Type, *, index: int) -> TensorType:
    if isinstance(results, TensorType):
        raise Error("it has one result, which needs no index")
    require(0 <= index < len(results), f"there is no result {index}")
    return results[index]


def _var_type(*, type: TensorType) -> TensorType:
    require(isinstance(type, TensorType), f"{type!r} is not a tensor type")
    return type


def _unbound(*, type: TensorType) -> Array:
    raise Error(f"a variable of type {type} has no value")


VAR = Op("var", _var_type, _unbound, pure=False)
CONST = Op("const", lambda *, value: TensorType.of(value), lambda *, value: value)
ITEM = Op("item", _item_type, lambda results, *, index: results[index])


def variable(name: str | None, type: TensorType) -> Node:
    return Node(VAR, (), {"type": type}, name)


class ShapelessVariable(Node):
    """A weight declared without a shape, as Relay allows. The first layer to read it settles it.

    Until then it has no `type`, so no other node can be built on it and no graph ever changes.
    """

    __slots__ = ("_dtype", "is_settled")
    _dtype: str
    is_settled: bool

    def __init__(self, name: str, dtype: Any) -> None:
        fields = {"op": VAR, "inputs": (), "name": name, "origin": None, "_dtype": as_dtype(dtype)}
        for key, value in fields.items():
            object.__setattr__(self, key, value)
        object.__setattr__(self, "is_settled", False)

    def __getattr__(self, key: str) -> Any:
        if key not in ("type", "attrs"):
            raise AttributeError(key)
        raise Error(
            f"the variable {self.name!r} has no shape, and no layer has given it one: "
            f"write var({self.name!r}, shape=...)"
        )

    def settle(self, shape: Shape) -> None:
        Node.__init__(self, VAR, (), {"type": TensorType(shape, self._dtype)}, self.name)
        object.__setattr__(self, "is_settled", True)

    def __repr__(self) -> str:
        return super().__repr__() if self.is_settled else f"<var {self.name!r} with no shape>"


def const(value: Any, dtype: Any = None) -> Node:
    """A constant. As in Relay, Python's floats become float32 and its integers int32."""
    try:
        array = np.asarray(value)
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            dtype = {"float64": "float32", "int64": "int32"}.get(array.dtype.name)
        array = np.array(value, as_dtype(dtype or array.dtype), order="C")
    except (TypeError, ValueError, OverflowError) as problem:
        raise Error(f"cannot make a constant of {type(value).__name__}: {problem}") from None
    array.flags.writeable = False
    return CONST(value=array)


def as_operand(value: Any, dtype: str | None) -> Node:
    """A node as it is, or a number in the element type of the tensor that it meets."""
    if isinstance(value, Node):
        return value
    result = const(value, dtype)
    if result.value.dtype.kind != "f" and not np.array_equal(result.value, value):
        raise Error(f"{value} is not a whole number that {dtype} holds: cast the tensor first")
    return result
