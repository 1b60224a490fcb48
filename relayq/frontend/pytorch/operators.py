"""How each operator reaches ONNX.

In order: by a decomposition or a translation of ours; by onnxscript's translation, if that is
verified and fits the arguments; by PyTorch's decomposition into other operators; or not at all.
Some of onnxscript's are wrong without a word. Each result must have its traced shape and type.
"""

import copy
import dis
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from relayq.frontend.pytorch import internals
from relayq.frontend.pytorch.decompositions import DECOMPOSITIONS
from relayq.frontend.pytorch.resizing import RESIZINGS
from relayq.frontend.pytorch.size_arithmetic import SIZE_TRANSLATIONS
from relayq.frontend.pytorch.translations import OPSET, TRANSLATIONS
from relayq.frontend.pytorch.verified import is_verified, may_ignore, misfit

_OF_OTHER_PACKAGES = ("torchvision::nms", "quantized_decomposed::quantize_per_tensor")


def registry() -> Any:
    # Packages such as torchvision add their operators when they are imported.
    return _registry(tuple(map(internals.operator_named, _OF_OTHER_PACKAGES)))


@functools.lru_cache(maxsize=1)
def _registry(_optional: tuple[Any, ...]) -> Any:
    found = internals.new_registry(OPSET)
    internals.keep_translations(found, _is_trusted)
    for op, translation in {**_by_operator(TRANSLATIONS), **SIZE_TRANSLATIONS}.items():
        found.register_op(op, translation)
    return found


def _is_trusted(op: Any, on_complex: bool) -> bool:
    """What is no operator is control flow, or Python's own work on sizes."""
    return not internals.is_operator(op) or is_verified(op.name(), on_complex)


def _by_operator(table: Mapping[str, Any]) -> dict[Any, Any]:
    named = ((internals.operator_named(name), value) for name, value in table.items())
    return {op: value for op, value in named if op is not None}


def decompose(program: Any) -> Any:
    """The program in terms of operators that have translations, wherever it can be."""
    table = internals.decompositions()
    for op in internals.translated_operators(registry()):
        if op in table:
            table[op] = _unless_translated(op, table[op])
    for op, ours in _by_operator(DECOMPOSITIONS | RESIZINGS).items():
        table[op] = _first_of(ours, table.get(op))
    # With example inputs, PyTorch would run the program's guards, and so add guards of theirs.
    program = copy.copy(program)
    program.example_inputs = None
    return program.run_decompositions(table)


def _unless_translated(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        return decomposition(*args, **kwargs) if obstacle(op, args, kwargs) else NotImplemented

    return decompose


def _first_of(first: Callable[..., Any], second: Callable[..., Any] | None) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        result = first(*args, **kwargs)
        return second(*args, **kwargs) if result is NotImplemented and second else result

    return decompose


def arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of a call, by name."""
    defaults = {p.name: p.default_value for p in internals.parameters(op)}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def obstacle(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """What in this call the operator's translation would get wrong, if anything."""
    given = arguments(op, args, kwargs)
    translation = internals.translation(registry(), op)
    for parameter in _unread(op, translation) if translation else ():
        value = given[parameter.name]
        if torch.is_tensor(value) or value != parameter.default_value:
            return f"with {parameter.name}"
    return misfit(op.name(), given)


@functools.cache
def _unread(op: Any, translation: Any) -> list[Any]:
    """The parameters that bear on the operator's result, and that its translation never reads."""
    code = translation.__code__
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    read = {name for names in loads for name in (names if isinstance(names, tuple) else [names])}
    read.update(code.co_cellvars)
    by_position = iter(code.co_varnames[: code.co_argcount])
    return [
        parameter
        for parameter in internals.parameters(op)
        if (parameter.name if parameter.kwarg_only else next(by_position, None)) not in read
        and not may_ignore(op.name(), parameter.name)
    ]
