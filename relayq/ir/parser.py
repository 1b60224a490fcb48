"""Text to modules: the inverse of `printer.py`.

Text written by hand may also leave types out, nest calls, and give an operand as a bare
number, which takes the element type of the call's first tensor.
"""

from __future__ import annotations

import base64
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from relayq.errors import Error
from relayq.ir import dims
from relayq.ir.attributes import declared, require_kinds
from relayq.ir.conditions import Condition
from relayq.ir.dims import Dim
from relayq.ir.function import Function, IRModule
from relayq.ir.node import CONST, Node, Origin, as_operand, const, freeze, lookup, variable
from relayq.ir.printer import PLAIN_NAME
from relayq.ir.types import DTYPES, Array, TensorType, fixed
from relayq.ir.verifier import require_nesting, verify

T = TypeVar("T")

_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_NUMBER = r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_TOKEN = (
    r"\s*+(?:#[^\n]*+\s*+)*+"
    rf"([][(),:=]|[%@](?:{PLAIN_NAME}|\d+|{_STRING})(?:~\d+)?|\$\d+"
    rf"|{_STRING}|{_NUMBER}|{PLAIN_NAME}|\S|\Z)"
)
_DATA = r"\$\d*\s*[=#]"  # a quick test for what may start a data section
_LITERALS = {"True": True, "False": False, "None": None, "inf": np.inf, "nan": np.nan}
_SCALAR = "|".join([_NUMBER, *_LITERALS])
_END = "the end of the text"
_SHORT_LIST = 24  # tokens
_pattern = functools.cache(re.compile)


def parse(text: str) -> IRModule:
    """Read what `str(mod)` wrote."""
    if not isinstance(text, str):
        raise Error(f"parse takes the text of a module, not {type(text).__name__}")
    return parse_with_arrays(text, ())


def parse_with_arrays(text: str, arrays: Sequence[Array]) -> IRModule:
    """The inverse of `text_and_arrays`."""
    parser = _Parser(text, arrays)
    try:
        mod = parser.module()
    except (Error, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as problem:
        raise Error(f"line {parser.line}: {problem}") from None
    return verify(mod)


def _name_of(reference: str) -> str | None:
    if reference[1] == '"':
        return _unquoted(reference[1 : reference.rindex('"') + 1])
    stem = reference[1:].partition("~")[0]
    return None if stem.isdigit() else stem


def _unquoted(string: str) -> str:
    is_plain = "\\" not in string and string.isprintable()
    return string[1:-1] if is_plain else str(json.loads(string))


class _Parser:
    def __init__(self, text: str, arrays: Sequence[Array]) -> None:
        self._text = text
        self._tokens: list[str] = [*filter(None, re.findall(_TOKEN, text)), _END]
        self._position = 0
        self._large: dict[str, Array] = {f"${i}": freeze(x) for i, x in enumerate(arrays)}
        self._scope: dict[str, Node] = {}
        self._seen: dict[tuple[str, ...], Any] = {}
        self._depth = 0

    @property
    def line(self) -> int:
        starts = (match.start(1) for match in re.finditer(_TOKEN, self._text) if match[1])
        last = max(itertools.islice(starts, max(self._position, 1)), default=0)
        return self._text.count("\n", 0, last) + 1

    def module(self) -> IRModule:
        self._read_data_section()
        functions, attrs = {}, {}
        while self._peek() != _END:
            if self._accept("attribute"):
                key = self._take(PLAIN_NAME, "a name")
                self._expect("=")
                attrs[key] = self._attr()
            else:
                self._expect("def")
                name = self._take("@.+", "a function's name")
                functions[name[1:] if name[1:].isdigit() else _name_of(name) or ""] = (
                    self._function()
                )
        if not functions:
            raise Error("expected a function")
        return IRModule(functions, attrs)

    def _read_data_section(self) -> None:
        """Large constants come last, and are needed first."""
        if not re.search(_DATA, self._text):
            return
        pairs = enumerate(itertools.pairwise(self._tokens))
        start = next((i for i, (a, b) in pairs if b == "=" and a[0] == "$"), len(self._tokens) - 1)
        self._position = start
        while self._peek() != _END:
            key = self._take(r"\$\d+", "a constant such as $0")
            self._expect("=")
            kind = self._type()
            raw = base64.b64decode(self._string(), validate=True)
            stored = np.frombuffer(raw, np.dtype(kind.dtype).newbyteorder("<"))
            self._large[key] = freeze(stored.astype(kind.dtype).reshape(fixed(kind.shape)))
        self._tokens[start:] = [_END]
        self._position = 0

    def _function(self) -> Function:
        require_nesting(self._depth)
        self._depth += 1
        outer, self._scope = self._scope, {}
        params = self._list("(", self._param, ")")
        self._expect("{")
        conditions = []
        while self._accept("require"):
            conditions.append(self._condition())
        while not self._accept("return"):
            self._statement()
        results = [self._result()]
        while self._accept(","):
            results.append(self._result())
        self._expect("}")
        self._scope = outer
        self._depth -= 1
        function = Function(params, [node for node, _ in results])
        names: list[str] = []
        for (node, given), default in zip(results, function.output_names, strict=True):
            own = default if node.name is None or node.name in names else node.name
            names.append(own if given is None else given)
        return Function(params, function.outputs, names, conditions)

    def _condition(self) -> Condition:
        relation = self._take(PLAIN_NAME, "a relation")
        sizes = self._list("(", self._dim, ")")
        if len(sizes) != 2:
            raise Error(f"{relation} takes two sizes, not {len(sizes)}")
        reason = self._string()
        layer = self._string() if self._accept("from") else ""
        return Condition(sizes[0], relation, sizes[1], reason, layer)

    def _param(self) -> Node:
        reference = self._take("%.+", "a parameter")
        self._expect(":")
        return self._define(reference, variable(_name_of(reference), self._type()))

    def _statement(self) -> None:
        reference = self._take("%.+", "an assignment or 'return'")
        stated = self._attr() if self._accept(":") else None
        self._expect("=")
        is_alias = self._peek().startswith("%")
        node = self._expression()
        if stated not in (None, node.type):
            raise Error(f"{reference} is declared {stated} but is {node.type}")
        origin = None
        if self._accept("from"):
            op = self._string() if self._peek()[0] == '"' else self._take(PLAIN_NAME, "a kind")
            origin = Origin(self._string(), op, self._string() if self._peek()[0] == '"' else "")
        named = node if is_alias else node.replace(name=_name_of(reference), origin=origin)
        self._define(reference, named)

    def _define(self, reference: str, node: Node) -> Node:
        if reference in self._scope:
            raise Error(f"{reference} is defined twice")
        self._scope[reference] = node
        return node

    def _result(self) -> tuple[Node, str | None]:
        node = self._expression()
        return node, self._string() if self._accept("as") else None

    def _expression(self) -> Node:
        token = self._peek()
        if token[0] == "%":
            reference = self._take("%.+", "a tensor")
            if reference not in self._scope:
                raise Error(f"{reference} is not defined")
            return self._scope[reference]
        if token[0] == "$" or token in DTYPES:
            return CONST(value=self._attr())
        op = lookup(self._take(PLAIN_NAME, "an operator"))
        attrs: dict[str, Any] = {}
        operands = [x for x in self._list("(", lambda: self._argument(attrs), ")") if x is not None]
        types = (x.type for x in operands if isinstance(x, Node))
        dtype = next((t.dtype for t in types if isinstance(t, TensorType)), None)
        require_kinds(attrs, declared(op))
        return op(*(as_operand(x, dtype) for x in operands), **attrs)

    def _argument(self, attrs: dict[str, Any]) -> Node | float | None:
        token = self._peek()
        if token != _END and self._tokens[self._position + 1] == "=":
            key = self._take(PLAIN_NAME, "an attribute")
            self._position += 1
            attrs[key] = self._attr()
            return None
        is_number = token in ("-", "inf", "nan") or token[0].isdigit()
        return self._scalar() if is_number else self._expression()

    def _attr(self) -> Any:
        token = self._peek()
        if token == "[":
            return self._once(lambda: tuple(self._list("[", self._attr, "]")))
        if token in DTYPES:
            return self._type_or_array()
        if token.startswith("$"):
            return self._large_array()
        if self._accept("fn"):
            return self._function()
        if self._accept("<"):
            dim = self._dim()
            self._expect(">")
            return dim
        return self._string() if token.startswith('"') else self._scalar()

    def _once(self, read: Callable[[], T]) -> T:
        """Most of a text is a few shapes and short lists, over and over. They end at a `]`."""
        ahead = self._tokens[self._position : self._position + _SHORT_LIST]
        if "]" not in ahead:
            return read()
        tokens = tuple(ahead[: ahead.index("]") + 1])
        end = self._position + len(tokens)
        value: T | None = self._seen.get(tokens)
        if value is not None:
            self._position = end
            return value
        value = read()
        if self._position == end:
            self._seen[tokens] = value
        return value

    def _large_array(self) -> Array:
        key = self._take(r"\$\d+", "a constant such as $0")
        if key not in self._large:
            raise Error(f"the data of {key} is missing; str(mod) includes it, repr(mod) does not")
        return self._large[key]

    def _type_or_array(self) -> TensorType | Array:
        kind = self._once(self._type)
        if self._peek() != "(":
            return kind
        values = self._list("(", self._scalar, ")")
        return const(values, kind.dtype).value.reshape(fixed(kind.shape))

    def _type(self) -> TensorType:
        dtype = self._take("|".join(DTYPES), "an element type")
        return TensorType(self._list("[", self._dim, "]"), dtype)

    def _scalar(self) -> Any:
        negative = self._accept("-")
        token = self._take(_SCALAR, "a value")
        if token in _LITERALS:
            value: Any = _LITERALS[token]
        else:
            value = int(token) if token.isdigit() else float(token)
        return -value if negative else value

    def _dim(self) -> Dim:
        total = self._dim_product()
        while self._peek() in ("+", "-"):
            self._accept("+")
            total = total + self._dim_product()
        return total

    def _dim_product(self) -> Dim:
        result: Dim = -1 if self._accept("-") else 1
        result = result * self._dim_factor()
        while self._accept("*"):
            result = result * self._dim_factor()
        return result

    def _dim_factor(self) -> Dim:
        if self._peek().startswith('"'):
            return dims.symbol(self._string())
        token = self._take(rf"\d+|{PLAIN_NAME}", "a size")
        if token in dims.FUNCTIONS:
            return dims.FUNCTIONS[token](*self._list("(", self._dim, ")"))
        return int(token) if token.isdigit() else dims.symbol(token)

    def _list(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self._expect(opening)
        items = []
        while self._tokens[self._position] != closing:
            items.append(item())
            if self._tokens[self._position] != closing:
                self._expect(",")
        self._position += 1
        return items

    def _string(self) -> str:
        token = self._peek()
        self._position += 1
        if token[0] != '"' or len(token) == 1:
            raise _unexpected("a string", token)
        return _unquoted(token)

    def _peek(self) -> str:
        return self._tokens[self._position]

    def _accept(self, token: str) -> bool:
        found = self._tokens[self._position] == token
        self._position += found
        return found

    def _expect(self, token: str) -> None:
        found = self._tokens[self._position]
        self._position += 1
        if found != token:
            raise _unexpected(repr(token), found)

    def _take(self, pattern: str, what: str) -> str:
        token = self._tokens[self._position]
        self._position += 1
        if not _pattern(pattern).fullmatch(token):
            raise _unexpected(what, token)
        return token


def _unexpected(what: str, token: str) -> Error:
    return Error(f"expected {what}, found {token[:40]}")
