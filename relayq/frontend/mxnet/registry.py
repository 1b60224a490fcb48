"""What a converter is, and how a node's attributes reach it.

A converter takes the node's inputs, then its attributes as keywords with MXNet's defaults. Its
signature is its contract: the annotations say how to read each attribute's text, and an attribute
that it does not name is refused, never dropped.
"""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, TypeAlias, TypeVar

from relayq.errors import Error
from relayq.frontend.builder import Builder
from relayq.frontend.mxnet.graph import Operation
from relayq.ir import Node
from relayq.ir.types import as_dtype, require

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
# One result, numbered results, or results by the ends of their names.
Converter: TypeAlias = Callable[..., Node | Sequence[Node] | Mapping[str, Node]]
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[str, Converter] = {}

# Attributes that steer training, placement or the choice of a kernel, and change no result.
_HINTS = re.compile(
    r"__\w+__|cudnn_\w+|(\w+_)?(lr_mult|wd_mult|ctx_group|force_mirroring|mirror_stage)"
    r"|ctx|forward_stype|grad_scale|momentum|num_args|profiler_scope|sparse_grad|workspace"
)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# What converters call the inputs that a checkpoint must supply.
_LEARNED = {"weight", "bias", "gamma", "beta", "moving_mean", "moving_var", "parameters"}

_signature = functools.cache(inspect.signature)


def converts(*names: str) -> Callable[[C], C]:
    def register(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def supports(condition: object, what: str) -> None:
    require(condition, f"{what} is not supported")


def computed_as(dtype: Any) -> str:
    name = as_dtype(dtype)
    return "float32" if name == "float16" else name


def learned_inputs(operation: Operation) -> list[Operation]:
    roles = _signature(CONVERTERS[operation.op]).parameters
    pairs = zip(roles, operation.inputs, strict=False)
    return [value.operation for role, value in pairs if role in _LEARNED]


def convert(operation: Operation, inputs: Sequence[Node], builder: Builder) -> dict[str, Node]:
    """The results, by the ends that MXNet gives their names."""
    converter = CONVERTERS[operation.op]
    parameters = _signature(converter).parameters
    attrs: dict[str, Any] = {"builder": builder} if "builder" in parameters else {}
    for key, text in operation.attrs.items():
        if key in parameters:
            attrs[key] = read_attribute(key, text, parameters[key].annotation)
        else:
            supports(_HINTS.fullmatch(key), f"the attribute {key}={text}")
    _signature(converter).bind(*inputs, **attrs)
    results = converter(*inputs, **attrs)
    if isinstance(results, Node):
        return {"output": results}
    if isinstance(results, Mapping):
        return dict(results)
    return {f"output{index}": result for index, result in enumerate(results)}


def read_attribute(key: str, text: str, kind: Any) -> Any:
    try:
        return _read(text.strip(), kind)
    except (ValueError, KeyError):
        raise Error(f"the attribute {key} cannot be {text!r}") from None


def _read(text: str, kind: Any) -> Any:
    arguments = typing.get_args(kind)
    if isinstance(kind, UnionType):
        return None if text == "None" and NoneType in arguments else _read(text, arguments[0])
    if typing.get_origin(kind) is tuple:
        items = [] if text == "None" else text.strip("()[] ").split(",")
        return tuple(_read(item.strip(), arguments[0]) for item in items if item.strip())
    if kind is bool:
        return _BOOLEANS[text.lower()]
    return int(text.removesuffix("L")) if kind is int else kind(text)  # Python 2 wrote 3L
