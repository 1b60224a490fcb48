"""A module's nested arguments and results, as the flat, named tensors that a graph has."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from relayq.errors import Error
from relayq.frontend.pytorch import internals

# The keys and indices that lead to a tensor.
Path = tuple[str | int, ...]


class Arguments:
    """An example call. Its tensors become inputs, and all else in it is fixed."""

    def __init__(self, module: Any, example_inputs: Any) -> None:
        bound = _bind(module, example_inputs)
        # Keywords that `**kwargs` collects go by their own names, like the declared ones.
        declared = {name: v for name, v in bound.arguments.items() if not _collects(bound, name)}
        self.by_name = {**declared, **bound.kwargs}
        self._bound = bound
        self._leaves, self._structure = internals.tree_flatten(self.by_name)
        found = [(path, leaf) for path, leaf in _leaves(self.by_name) if torch.is_tensor(leaf)]
        self.paths = [path for path, _ in found]
        self.names = _input_names(self.paths)
        self.tensors = list(map(_as_example, self.names, (tensor for _, tensor in found)))
        # The examples that lie otherwise in memory than their copies, and than a model's inputs.
        self.views = [
            name
            for name, (_, tensor) in zip(self.names, found, strict=True)
            if tensor.storage_offset() or not tensor.is_contiguous()
        ]
        for path, leaf in _leaves(self.by_name):
            if _is_filled_cache(leaf):
                raise Error(
                    f"the argument {_joined(path)!r} is a key-value cache, whose tensors would "
                    "become constants: from_transformers imports the model with its cache as state"
                )
        if not self.tensors:
            raise Error("example_inputs holds no tensor; pass what you would call the module with")

    def call(self, module: Any, tensors: Sequence[Any]) -> Any:
        """The same call, with other tensors."""
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else _spare(x) for x in self._leaves]
        values = internals.tree_unflatten(leaves, self._structure)
        bound = inspect.BoundArguments(self._bound.signature, values)
        return module(*bound.args, **{name: values[name] for name in self._bound.kwargs})


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """What is traced: the module, from a list of tensors to a dict of them."""

    def __init__(self, module: Any, arguments: Arguments, inner: str = "") -> None:
        super().__init__()
        self.module = module
        self.root = f"module.{inner}".removesuffix(".")  # which starts every traced name
        self.arguments = arguments
        # Pairs of (input, axis) that have one size.
        self.equal_axes: Sequence[tuple[tuple[int, int], tuple[int, int]]] = ()

    def forward(self, tensors: Sequence[Any]) -> dict[str, Any]:
        for (a, a_axis), (b, b_axis) in self.equal_axes:
            internals.check(tensors[a].shape[a_axis] == tensors[b].shape[b_axis])
        results = named_results(self.arguments.call(self.module, tensors))
        return {name: value for name, value in results if torch.is_tensor(value)}


def named_results(result: Any) -> list[tuple[str, Any]]:
    """`output` for one, `output0` and `output1.0` in a tuple, and a dict's or record's own keys."""
    named: dict[str, Any] = {}
    for path, leaf in _leaves(_opened(result)):
        name = _joined(path)
        name = name if path and isinstance(path[0], str) else f"output{name}"
        if name in named:
            raise Error(f"two of the module's outputs would both be named {name!r}: rename one")
        named[name] = leaf
    return list(named.items())


def _is_cache(value: Any) -> bool:
    """Hugging Face's, which every call fills."""
    return hasattr(value, "get_seq_length") and not isinstance(value, torch.nn.Module)


def _is_filled_cache(value: Any) -> bool:
    return _is_cache(value) and bool(value.get_seq_length())


def _spare(value: Any) -> Any:
    return copy.deepcopy(value) if _is_cache(value) else value


def _leaves(tree: Any) -> Iterator[tuple[Path, Any]]:
    for keys, leaf in internals.tree_leaves_with_path(tree):
        # Each kind of key has one field: an index, a dict's key or an attribute's name.
        yield tuple(dataclasses.astuple(key)[0] for key in keys), leaf


def _opened(result: Any) -> Any:
    """With dicts for the dataclasses and mappings that PyTorch does not look into."""

    def opened(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf):
            leaf = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
        return _opened(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return internals.tree_map(opened, result)


def _joined(path: Path) -> str:
    return ".".join(map(str, path))


def _input_names(paths: Sequence[Path]) -> list[str]:
    """A dict's tensors go by their keys where that is clear, so that the dict can be a feed."""
    short = [_joined(p[1:] if p[1:] and isinstance(p[1], str) else p) for p in paths]
    return short if len(set(short)) == len(short) else list(map(_joined, paths))


def _bind(module: Any, example_inputs: Any) -> inspect.BoundArguments:
    signature = inspect.signature(module.forward)
    if example_inputs is None:
        raise Error("an nn.Module is traced on example inputs: from_pytorch(module, (x,))")
    is_sequence = type(example_inputs) in (tuple, list)
    values = [_plain(value) for value in (example_inputs if is_sequence else [example_inputs])]
    calls: list[tuple[Sequence[Any], Mapping[str, Any]]] = [(values, {})]
    if values and isinstance(values[-1], dict):
        calls.insert(0, (values[:-1], values[-1]))
    problems = []
    for args, kwargs in calls:
        try:
            return signature.bind(*args, **kwargs)
        except TypeError as problem:
            problems.append(problem)
    takes = ", ".join(signature.parameters)
    raise Error(f"example_inputs does not fit {type(module).__name__}({takes}): {problems[0]}")


def _collects(bound: inspect.BoundArguments, name: str) -> bool:
    return bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD


def _plain(value: Any) -> Any:
    """With a dict for a tokenizer's result, and tensors for NumPy's arrays."""
    if isinstance(value, Mapping) and internals.tree_is_leaf(value):
        value = dict(value)
    return internals.tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), value)


def _as_example(name: str, tensor: Any) -> Any:
    """A copy of its own: one tensor given twice would be traced as one input."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(f"the input {name!r} is sparse, nested or quantized: pass a plain tensor")
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
