"""Making the JSON of a `.pt2` file safe to hand to PyTorch.

PyTorch evaluates its expressions, calls its targets, imports what its tree specs name, and pastes
its names into Python source. So each string is rebuilt, or held to a form that can do none of
that. A string in a place that is not known here must be a bare word.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from relayq.frontend.pytorch import internals

_SYMBOL = re.compile(r"(s|u|zf|zuf)\d{1,6}", re.ASCII)
_NUMBER = re.compile(r"[-+]?(inf|nan|[\d.]+(e[-+]?\d+)?)", re.ASCII)
_SYMPY = """
    Abs Add And CeilDiv CeilToInt CleanDiv Eq Equality ExprCondPair FloatPow FloatTrueDiv FloorDiv
    FloorToInt GreaterThan Identity IntTrueDiv Integer IsNonOverlappingAndDenseIndicator LShift
    LessThan Max Min Mod ModularIndexing Mul Ne Not OpaqueUnaryFn_sqrt Or Piecewise Pow PowByNatural
    PythonMod RShift Rational RoundDecimal RoundToInt StrictGreaterThan StrictLessThan ToFloat
    TruncToFloat TruncToInt Unequality Where ceiling floor
"""
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchvision|onnx)\.(\w+\.\w+)"
)
_OTHER_TARGET = re.compile(
    r"""
    torch\.ops\.higher_order\.(cond|while_loop|scan|associative_scan|map_impl|invoke_subgraph
        |wrap_with_set_grad_enabled|wrap_with_autocast)
    | _operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_
        |lshift|rshift|getitem)
    | math\.(ceil|floor|trunc)
    | torch\.(sym_(float|int|ite|max|min|not|sum)|_sym_sqrt)
    """,
    re.VERBOSE,
)
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}


class MayRunCode(Exception):
    """Names a part of a file that is more than data."""


def screened(program: Mapping[str, Any]) -> dict[str, Any]:
    """The program, without what an import does not need."""
    module = program["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    records = module.get("treespec_namedtuple_fields", {})
    call = {
        "inputs": [],
        "outputs": [],
        "in_spec": _tree_spec(signature["in_spec"], records, plain_name),
        "out_spec": _tree_spec(signature["out_spec"], records, str),
        "forward_arg_names": _checked(signature.get("forward_arg_names") or _numbered(signature)),
    }
    kept = "opset_version", "schema_version", "verifiers"
    ranges = program["range_constraints"]
    return {
        **_checked({key: program[key] for key in kept if key in program}),
        "range_constraints": {key: _checked(ranges[key]) for key in ranges if _expression(key)},
        "graph_module": {
            **_checked({key: module[key] for key in ("graph", "signature")}),
            "module_call_graph": [{"fqn": "", "signature": call}],
        },
    }


def _numbered(signature: Mapping[str, Any]) -> list[str]:
    """The names that PyTorch would give the arguments."""
    args, kwargs = json.loads(signature["in_spec"])[1]["children_spec"]
    return [
        *(f"arg_{i}" for i in range(len(args["children_spec"]))),
        *json.loads(kwargs["context"]),
    ]


def _checked(value: Any, key: str = "") -> Any:
    if key == "metadata":
        return {name: plain_name(value[name]) for name in ("nn_module_stack",) if name in value}
    if isinstance(value, dict):
        return {_word(name): _checked(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_checked(item, key) for item in value]
    return _STRINGS.get(key, _word)(value) if isinstance(value, str) else value


def _word(text: str) -> str:
    if text and not text.isidentifier():
        raise MayRunCode(f"the name {text[:80]!r}")
    return text


def plain_name(name: str) -> str:
    """A module's or a weight's name is put between quotes, or followed as a chain of attributes."""
    if not name.isprintable() or re.search(r"""["'\\]|(^|\.)__\w+__(\.|$)""", name):
        raise MayRunCode(f"the name {name[:80]!r}")
    return name


def _target(name: str) -> str:
    if match := _OPERATOR.fullmatch(name):
        op = internals.operator_named(f"{match[1]}::{match[2]}")
        # One that PyTorch does not know is reported when it is looked up.
        if op is None or internals.only_computes(op):
            return name
    elif _OTHER_TARGET.fullmatch(name):
        return name
    raise MayRunCode(f"a call of {name[:80]!r}")


def _expression(text: str) -> str:
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        tree = None
    if tree is None or not _is_arithmetic(tree):
        raise MayRunCode(f"the expression {text[:80]!r}")
    return ast.unparse(tree)


def _is_arithmetic(node: ast.expr) -> bool:
    """SymPy evaluates any string that a function is given, so only two may have one."""
    match node:
        case ast.Constant(value=int() | float()):
            return True
        case ast.Name(name):
            return name in ("true", "false", "oo") or bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(operand=operand):
            return _is_arithmetic(operand)
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
            return _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str(text))], options):
            plain = all(option.arg and _is_arithmetic(option.value) for option in options)
            return plain and bool((_SYMBOL if kind == "Symbol" else _NUMBER).fullmatch(text))
        case ast.Call(ast.Name(function), operands, []):
            return function in _SYMPY.split() and all(map(_is_arithmetic, operands))
    return False


def _tree_spec(text: str, records: Mapping[str, Any], key_from: Callable[[str], str]) -> str:
    """The same nesting in tuples and dicts, which name no class and no module."""

    def rebuilt(spec: Mapping[str, Any]) -> Mapping[str, Any]:
        if spec["type"] is None:
            return _LEAF
        children = list(map(rebuilt, spec["children_spec"]))
        keys = _keys(spec, records)
        if keys is None or len(keys) != len(children):
            return {"type": "builtins.tuple", "context": "null", "children_spec": children}
        keys = [key["name"] if isinstance(key, dict) else key for key in keys]  # an Enum's member
        keys = [key if isinstance(key, int) else key_from(str(key)) for key in keys]
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}

    return json.dumps([1, rebuilt(json.loads(text)[1])])


def _keys(spec: Mapping[str, Any], records: Mapping[str, Any]) -> list[Any] | None:
    """Those of a dict, a named tuple, a dataclass or a Hugging Face output."""
    context = spec["context"]
    if spec["type"] == "collections.namedtuple":
        context = records.get(context, {}).get("field_names")
    elif isinstance(context, dict):
        context = context.get("dict_context")
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    if not isinstance(context, list):
        return None
    is_dataclass = "dict" not in spec["type"].lower() and context and isinstance(context[0], list)
    return context[0] if is_dataclass else context


_STRINGS: dict[str, Callable[[str], str]] = {
    # An operator's arguments reach the source through `repr`.
    **dict.fromkeys(["as_string", "as_strings"], str),
    **dict.fromkeys(
        ["as_float", "as_floats"], lambda text: text if text == "-Infinity" else _word(text)
    ),
    **dict.fromkeys(["target", "as_operator"], _target),
    **dict.fromkeys(["parameter_name", "buffer_name", "tensor_constant_name"], plain_name),
    "expr_str": _expression,
}
