"""Modules as text. `docs/ir.md` has the grammar, and `parser.py` reads it back."""

from __future__ import annotations

import base64
import json
import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from relayq.ir.conditions import Condition
from relayq.ir.dims import Symbolic
from relayq.ir.equality import array_key, attr_key
from relayq.ir.function import Function, IRModule
from relayq.ir.node import Node
from relayq.ir.types import Array, TensorType

INLINE_ELEMENTS = 8
PLAIN_NAME = r"[A-Za-z_][A-Za-z0-9_.]*"


def module_text(mod: IRModule, *, data: bool) -> str:
    text, arrays = text_and_arrays(mod)
    return text + "".join(f"${i} = {_encoded(array)}\n" for i, array in enumerate(arrays) if data)


def text_and_arrays(mod: IRModule) -> tuple[str, list[Array]]:
    """The text without its data section, and the arrays that it calls `$0`, `$1`, ..."""
    printer = _Printer()
    blocks = [f"attribute {key} = {printer.attr(value)}" for key, value in mod.attrs.items()]
    blocks += [f"def @{_name(name)}{printer.function(f)}" for name, f in mod.functions.items()]
    return "\n".join(blocks) + "\n", printer.large


def _name(name: str) -> str:
    return name if re.fullmatch(PLAIN_NAME, name) else json.dumps(name)


def _condition(c: Condition) -> str:
    text = f"require {c.relation}({c.size}, {c.other}) {json.dumps(c.reason)}"
    return f"{text} from {json.dumps(c.layer)}" if c.layer else text


def _encoded(array: Array) -> str:
    raw = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return f'{TensorType.of(array)} "{base64.b64encode(raw).decode()}"'


class _Printer:
    def __init__(self) -> None:
        self.large: list[Array] = []
        self._large_index: dict[Hashable, int] = {}
        self._depth = 0

    def function(self, function: Function) -> str:
        self._depth += 1
        taken: Counter[str | None] = Counter()
        references: dict[Node, str] = {}

        def declare(node: Node) -> str:
            count = taken[node.name]
            taken[node.name] += 1
            stem = str(count) if node.name is None else _name(node.name)
            references[node] = f"%{stem}~{count}" if count and node.name is not None else f"%{stem}"
            return f"{references[node]}: {self.attr(node.type)}"

        params = ", ".join(map(declare, function.params))
        lines = list(map(_condition, function.conditions))
        for node in function.nodes[len(function.params) :]:
            if node.is_const and node.name is None:
                references[node] = self._array(node.value)
            else:
                lines.append(f"{declare(node)} = {self._call(node, references)}")
        results = (
            references[node] + ("" if name == node.name else f" as {json.dumps(name)}")
            for node, name in zip(function.outputs, function.output_names, strict=True)
        )
        lines.append(f"return {', '.join(results)}")
        self._depth -= 1
        indent = "  " * self._depth
        body = "".join(f"{indent}  {line}\n" for line in lines)
        return f"({params}) {{\n{body}{indent}}}"

    def _call(self, node: Node, references: dict[Node, str]) -> str:
        if node.is_const:
            return self._array(node.value)
        defaults = node.op.defaults
        arguments = [references[value] for value in node.inputs] + [
            f"{key}={self.attr(value)}"
            for key, value in sorted(node.attrs.items())
            if key not in defaults or attr_key(defaults[key]) != attr_key(value)
        ]
        text = f"{node.op.name}({', '.join(arguments)})"
        if node.origin is not None:
            layer, op, alias = node.origin
            text += f" from {_name(op)} {json.dumps(layer)}"
            text += f" {json.dumps(alias)}" if alias else ""
        return text

    def attr(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.attr, value))}]"
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, Function):
            return f"fn{self.function(value)}"
        if isinstance(value, Symbolic):
            return f"<{value}>"
        return json.dumps(value) if isinstance(value, str) else repr(value)

    def _array(self, array: Array) -> str:
        # A NaN's payload would not survive as a decimal.
        if array.size <= INLINE_ELEMENTS and not np.isnan(array).any():
            return f"{TensorType.of(array)}({', '.join(map(_number, array.flat))})"
        index = self._large_index.setdefault(array_key(array), len(self.large))
        if index == len(self.large):
            self.large.append(array)
        return f"${index}"


def _number(value: Any) -> str:
    """The short spelling if it reads back as the same value; print options may cut it."""
    short = str(value)
    exact = not isinstance(value, np.floating) or type(value)(float(short)) == value
    return short if exact else repr(float(value))
