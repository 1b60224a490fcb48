"""The functional IR: types, nodes, functions, rewriting and text. It knows no arithmetic."""

from relayq.ir.conditions import Condition, check_conditions
from relayq.ir.dims import Dim, Shape, Sizes, Symbolic, symbol
from relayq.ir.equality import assert_structural_equal, attr_key, structural_equal
from relayq.ir.function import Function, IRModule, free_vars, require_module, walk
from relayq.ir.node import (
    CONST,
    ITEM,
    VAR,
    Attrs,
    Fusion,
    Node,
    Op,
    Origin,
    Permutation,
    Role,
    const,
    variable,
)
from relayq.ir.parser import parse
from relayq.ir.rewriting import (
    Rule,
    Uses,
    inherit,
    map_functions,
    rewrite,
    rule,
    specialize,
    substitute,
    transform,
)
from relayq.ir.types import Array, TensorType, Type, fixed
from relayq.ir.verifier import verify

__all__ = [
    "CONST", "ITEM", "VAR", "Array", "Attrs", "Condition", "Dim", "Function", "Fusion", "IRModule",
    "Node", "Op", "Origin", "Permutation", "Role", "Rule", "Shape", "Sizes", "Symbolic",
    "TensorType", "Type", "Uses", "assert_structural_equal", "attr_key", "check_conditions",
    "const", "fixed", "free_vars", "inherit", "map_functions", "parse", "require_module", "rewrite",
    "rule", "specialize", "structural_equal", "substitute", "symbol", "transform", "variable",
    "verify", "walk",
]  # fmt: skip
