"""Annotate rules: in what form each operator needs its inputs.

A rule sees a node after all its readers, so it knows whether the result will be rounded.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass

import numpy as np

from relayq import ops
from relayq.ir import Function, Node, Role
from relayq.ops import recurrent
from relayq.ops.formats import Format, Scale
from relayq.passes.quantization.annotation.regions import Regions
from relayq.passes.quantization.layers import is_layer
from relayq.passes.quantization.registry import Registry
from relayq.passes.quantization.traits import is_elementwise, is_float32, variable_inputs

# A smaller table saves less memory than its scales and their kernel cost.
_SMALLEST_TABLE = 1024
_NARROWEST_TABLE = 8


class Need(enum.Enum):
    FLOAT = enum.auto()  # as it is, with no rounding
    AS_STORED = enum.auto()  # codes if the tensor is kept as codes anyway, else float
    TOWARD_CODES = enum.auto()  # the same, for a reader whose own result becomes codes
    CODES = enum.auto()  # uint8 with a static scale
    ROWS = enum.auto()  # uint8 with a scale for each row or pixel, found at run time
    SAMPLES = enum.auto()  # the same, for each index of axis 0
    TENSOR = enum.auto()  # the same, for the whole tensor
    INT16 = enum.auto()  # int16 with a static scale
    WEIGHT = enum.auto()  # a constant as int8, with output channels on axis 0


AT_RUN_TIME = {Need.ROWS: Scale.ROW, Need.SAMPLES: Scale.SAMPLE, Need.TENSOR: Scale.TENSOR}


def _need_of(input: Format) -> Need:
    if input.is_dynamic:
        return next(need for need, scale in AT_RUN_TIME.items() if scale is input.scale)
    return Need.INT16 if input.is_wide else Need.CODES


@dataclass(frozen=True)
class AnnotateContext:
    """What a rule knows of the graph around its node."""

    function: Function
    regions: Regions
    layers: Collection[Node]  # the integer ones
    integer_only: bool  # tables and integer products, in place of float epilogues
    rounded: bool  # the result is only ever read as codes, or on the way to codes

    def codes_if_integer(self, operand: Node) -> Need:
        usable = self.rounded and operand in self.regions.integer and is_float32(operand)
        return Need.CODES if usable else Need.FLOAT

    def layer_reads_codes(self, operand: Node) -> bool:
        return any(map(self.regions.reads_codes, self.function.readers[operand]))


# Gives the needs of the leading inputs; the others are read as they are.
AnnotateRule = Callable[[Node, AnnotateContext], Sequence[Need]]
annotate_rule: Registry[AnnotateRule] = Registry()


def rule_for(node: Node, layers: Container[Node], skipped: Container[Node]) -> AnnotateRule | None:
    """`layers` are the integer ones."""
    if node in skipped or (is_layer(node) and node not in layers):
        return None
    return annotate_rule.find(node.op) or (elementwise if is_elementwise(node) else None)


def is_table(node: Node) -> bool:
    """Whether it looks up rows of an embedding table that is worth storing as int8."""
    if node.op is not ops.take or node.attrs["axis"] != 0:
        return False
    table = node.inputs[0]
    if not (table.is_const and is_float32(table) and table.rank == 2):
        return False
    large = table.value.size >= _SMALLEST_TABLE and table.value.shape[1] >= _NARROWEST_TABLE
    return large and bool(np.isfinite(table.value).all())


@annotate_rule(Role.LAYER)
def _layer(node: Node, context: AnnotateContext) -> Sequence[Need]:
    return _need_of(context.regions.formats[node]), Need.WEIGHT


@annotate_rule(*recurrent.INTEGER_FORMS)
def _recurrence(node: Node, context: AnnotateContext) -> Sequence[Need]:
    """Gates and state stay float: the kernel rounds the state for its product alone."""
    return Need.FLOAT, Need.WEIGHT


@annotate_rule(Role.SAME_SCALE, Role.AVERAGE)
def _on_codes(node: Node, context: AnnotateContext) -> Sequence[Need]:
    return [context.codes_if_integer(node.inputs[0])]


@annotate_rule(ops.take)
def _take(node: Node, context: AnnotateContext) -> Sequence[Need]:
    """An embedding table is int8, with a scale for each row."""
    return [Need.WEIGHT] if is_table(node) else _on_codes(node, context)


@annotate_rule(Role.JOIN)
def _join(node: Node, context: AnnotateContext) -> Sequence[Need]:
    return [context.codes_if_integer(part) for part in node.inputs]


@annotate_rule(Role.POINTWISE)
def elementwise(node: Node, context: AnnotateContext) -> Sequence[Need]:
    """A function of one tensor is a float epilogue or, on that tensor's codes, a table."""
    source = context.regions.table_source.get(node)
    if not context.rounded or source is None:
        return [Need.AS_STORED] * len(node.inputs)
    tabulated = context.integer_only and context.codes_if_integer(source) is Need.CODES
    return [Need.CODES if tabulated and x is source else Need.TOWARD_CODES for x in node.inputs]


@annotate_rule(Role.CLAMP)
def _clamp(node: Node, context: AnnotateContext) -> Sequence[Need]:
    if context.rounded and node not in context.regions.table_source:
        return [Need.TOWARD_CODES]
    return elementwise(node, context) if context.rounded else [Need.FLOAT]


@annotate_rule(Role.SUM)
def _sum(node: Node, context: AnnotateContext) -> Sequence[Need]:
    """One rescale adds codes to one accumulator; a second accumulator is narrowed first."""
    if not context.rounded or node in context.regions.table_source:
        return elementwise(node, context)
    operands = node.inputs if node in context.regions.accumulators else ()
    addable = [x for x in operands if context.regions.can_add_to(x) and x.shape == node.shape]
    # An accumulator cannot be the negated side of a subtraction.
    kept = [x for x in addable if node.op is ops.add or x is node.inputs[0]][:1]

    def need(operand: Node) -> Need:
        if operand in kept:
            return Need.TOWARD_CODES
        if len(variable_inputs(node)) == 1:
            clamped = context.integer_only and operand.op.quantization is Role.CLAMP
            return context.codes_if_integer(operand) if clamped else Need.TOWARD_CODES
        if context.layer_reads_codes(operand):
            return Need.CODES
        narrow = context.integer_only or operand in context.regions.accumulators
        return context.codes_if_integer(operand) if narrow else Need.TOWARD_CODES

    return [need(operand) for operand in node.inputs]


@annotate_rule(Role.PRODUCT)
def _product(node: Node, context: AnnotateContext) -> Sequence[Need]:
    """A gate is more accurate in float, so it is rounded only where all must be integer."""
    if not context.rounded or node in context.regions.table_source:
        return elementwise(node, context)
    if context.integer_only and context.regions.integer.issuperset(variable_inputs(node)):
        return [context.codes_if_integer(operand) for operand in node.inputs]
    return [Need.TOWARD_CODES] * len(node.inputs)
