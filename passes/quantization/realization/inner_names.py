"""The source tensors that live on only inside a pending sum, so that `cut` can find them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from relayq import ops
from relayq.ir import Node, Role
from relayq.passes.quantization.realization.values import UNLIMITED, Sum, Value


class InnerNames(NamedTuple):
    product: str | None = None  # the layer alone, where it has a bias
    biased: str | None = None  # the layer with its bias
    whole: str | None = None  # those and the other terms, before any clamp

    @staticmethod
    def of(node: Node, total: Sum, values: Mapping[Node, Value]) -> InnerNames:
        """`total` is the value of `node`, and grew along a chain of the nodes before it."""
        found: dict[str, str] = {}
        earlier = list(node.inputs)
        while earlier:
            source = earlier.pop()
            part = values[source]
            if isinstance(part, Sum) and part.accumulator is total.accumulator:
                earlier = list(source.inputs)
                if source.name and (field := _field_of(part, total)):
                    found.setdefault(field, source.name)
        return InnerNames(**found)

    def on_layer(self, biased: Node) -> Node:
        """Name the nodes that were made for a layer and its bias."""
        return named(
            _with_product_named(biased, self.product) if self.product else biased, self.biased
        )


def named(node: Node, name: str | None) -> Node:
    return node.replace(name=name) if name else node


def _field_of(part: Sum, total: Sum) -> str | None:
    if part.limits != UNLIMITED:
        return None
    if not np.array_equal(part.offset, total.offset):
        return None if part.terms or part.offset.any() else "product"
    if not part.terms:
        return "biased"
    return "whole" if part.terms is total.terms else None


def _with_product_named(node: Node, name: str) -> Node:
    """It is the layer's int32 result or, with run-time scales, the multiplication by those."""
    if node.op.quantization is Role.LAYER or node.op is ops.multiply:
        return named(node, name)
    return node.with_inputs([_with_product_named(node.inputs[0], name), *node.inputs[1:]])
