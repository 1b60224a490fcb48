"""Symbolic sizes, as the ONNX operators that compute them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, MutableMapping
from typing import TYPE_CHECKING

import numpy as np

from relayq.export.onnx.graph import Tensor
from relayq.ir import Dim, Shape, Symbolic
from relayq.ir.types import require

if TYPE_CHECKING:
    from relayq.export.onnx.writer import Writer


class Sizes:
    """A size is an int64 tensor of one element. `sources` has a tensor and axis for each symbol."""

    def __init__(self, writer: Writer, sources: MutableMapping[str, tuple[Tensor, int]]) -> None:
        self._writer, self.sources = writer, sources

    def reveal(self, tensor: Tensor, shape: Shape) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, Symbolic) and size.name:
                self.sources.setdefault(size.name, (tensor, axis))

    def vector(self, sizes: Iterable[Dim]) -> Tensor:
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self._writer.constant(sizes, "int64")
        return self._writer.op("Concat", *map(self.one, sizes), axis=0)

    def scalar(self, size: Dim) -> Tensor:
        if isinstance(size, int):
            return self._writer.constant(size, "int64")
        return self._writer.op("Squeeze", self.one(size), np.zeros(1, np.int64))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """With a constant shape where a -1 can stand for the one size that is symbolic."""
        fixed = [size if isinstance(size, int) else -1 for size in shape]
        if fixed.count(-1) <= 1 and 0 not in fixed:
            return self._writer.op("Reshape", x, self.vector(fixed))
        return self._writer.op("Reshape", x, self.vector(shape), allowzero=1)

    def one(self, size: Dim) -> Tensor:
        if isinstance(size, int):
            return self._writer.constant([size], "int64")
        result: Tensor = self._writer.once(size, lambda: self._polynomial(size))
        return result

    def _polynomial(self, size: Symbolic) -> Tensor:
        add, multiply = (functools.partial(self._writer.op, name) for name in ("Add", "Mul"))
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [self._factor(factor.name, factor.operands) for factor in monomial]
            factors += [self.one(coefficient)] if coefficient != 1 or not factors else []
            terms.append(functools.reduce(multiply, factors))
        return functools.reduce(add, terms)

    def _factor(self, name: str, operands: Shape) -> Tensor:
        op = self._writer.op
        if not operands:
            require(name in self.sources, f"no tensor before it has the size {name!r}")
            source, axis = self.sources[name]
            return op("Shape", source, start=axis, end=axis + 1)
        a, b = map(self.one, operands)
        if name == "floordiv":  # Div alone rounds towards zero
            return op("Div", op("Sub", a, op("Mod", a, b)), b)
        if name == "broadcast":
            return op("Where", op("Equal", a, self.one(1)), b, a)
        return op(name.capitalize(), a, b)
