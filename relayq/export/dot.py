"""Modules as Graphviz graphs."""

from __future__ import annotations

import itertools
import textwrap
from collections import deque
from collections.abc import Iterator

from relayq.host.files import PathLike, atomic_write
from relayq.ir import ITEM, VAR, Function, IRModule, Node, TensorType, require_module
from relayq.ops import qnn
from relayq.passes.quantization.encodings import Encoding, encodings, module_encodings
from relayq.report.text import printable, scale_text

# Blue and orange stay apart for every common kind of colour blindness.
_INTEGER, _FLOAT, _CONVERSION, _OTHER = "#bcd9f2", "#fdd9a8", "#e0d0f0", "#eeeeee"
_LEGEND = {
    "int8 or int16": _INTEGER,
    "float": _FLOAT,
    "conversion": _CONVERSION,
    "other integers": _OTHER,
}
_LINE_WIDTH, _LONGEST_LINE = 44, 400


def to_dot(mod: IRModule, path: PathLike) -> None:
    """Write the graph for Graphviz, with types, scales and zero points on its edges.

    Operators on codes are blue, those on floats orange, and conversions purple. Grey is for other
    integers, such as indices. A frame on a dashed arrow is a branch, or the body of a loop.
    """
    text = "\n".join(_graph(require_module(mod))) + "\n"
    with atomic_write(path) as stream:
        stream.write(text.encode())


def _graph(mod: IRModule) -> Iterator[str]:
    cells = "".join(f'<td bgcolor="{colour}">{word}</td>' for word, colour in _LEGEND.items())
    yield "digraph model {  // Written by relayq"
    yield '  graph [fontname="Helvetica", fontsize=10, ranksep=0.25, labelloc=t, compound=true,'
    yield f'    label=<<table border="0" cellpadding="4"><tr>{cells}</tr></table>>]'
    yield '  node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded"]'
    yield '  edge [fontname="Helvetica", fontsize=9, color="#666666"]'
    numbers = itertools.count()
    # A branch or a loop's body is a box of its own, tied to the node that holds it.
    pending: deque[tuple[Function, str, str | None]] = deque([(mod.main, "", None)])
    while pending:
        function, title, holder = pending.popleft()
        names = {node: f"n{next(numbers)}" for node in function.nodes}
        lines = _function(function, names, encodings(function) if holder else module_encodings(mod))
        if holder is None:
            yield from (f"  {line}" for line in lines)
        else:
            entry = names[function.outputs[0]] + "_out0"
            yield f"  subgraph cluster_{entry} {{"
            yield f"    label={_label(title)}"
            yield from (f"    {line}" for line in lines)
            yield "  }"
            yield f"  {entry} -> {holder} [style=dashed, ltail=cluster_{entry}]"
        for node in function.nodes:
            bodies = ((key, f) for key, f in node.attrs.items() if isinstance(f, Function))
            pending += ((body, f"{key} of {node.label}", names[node]) for key, body in bodies)
    yield "}"


def _function(
    function: Function, names: dict[Node, str], known: dict[Node, Encoding]
) -> Iterator[str]:
    def edge(source: Node, target: str) -> str:
        lines = [str(source.type), *_scale_lines(known.get(source))]
        maker = source.inputs[0] if source.op is ITEM else source
        return f"{names[maker]} -> {target} [label={_label(*lines, side=True)}]"

    for node in function.nodes:
        if node.op is ITEM or (node.is_const and node not in function.outputs):
            continue  # an item is an edge from its maker, and a constant is listed in its readers
        shape = "ellipse" if node.op is VAR else "box"
        label, colour = _label(*_description(node, known)), _colour(node, known)
        yield f'{names[node]} [label={label}, shape={shape}, fillcolor="{colour}"]'
        yield from (edge(x, names[node]) for x in node.inputs if not x.is_const)
    for index, (node, name) in enumerate(zip(function.outputs, function.output_names, strict=True)):
        end = f"{names[node]}_out{index}"
        yield f'{end} [label={_label(name)}, shape=ellipse, fillcolor="{_tint(node, known)}"]'
        yield edge(node, end)


def _description(node: Node, known: dict[Node, Encoding]) -> Iterator[str]:
    if node.op is not VAR:
        yield node.attrs["kind"] if node.op.name == "onnx.reference" else node.op.name
    if node.op is VAR or node.label != node.op.name:
        yield node.label
    if node.op in (qnn.quantize, qnn.requantize, qnn.dequantize):
        return  # their constants are on the edges, as scales
    for constant in (x for x in node.inputs if x.is_const):
        value = f" = {constant.value.item():g}" if constant.value.size == 1 else ""
        yield f"{constant.type}{value}"
        yield from _scale_lines(known.get(constant))[:1]


def _scale_lines(encoding: Encoding | None) -> list[str]:
    if encoding is None:
        return []
    if encoding.scale is None:
        return ["scale found at run time"]
    zero_point = "varies" if encoding.zero_point is None else encoding.zero_point
    return [f"scale {scale_text(encoding.scale)}", f"zero point {zero_point}"]


def _colour(node: Node, known: dict[Node, Encoding]) -> str:
    if node.op in (qnn.quantize, qnn.dequantize, qnn.quantize_rows):
        return _CONVERSION
    return _INTEGER if node.op.name.startswith("qnn.") else _tint(node, known)


def _tint(node: Node, known: dict[Node, Encoding]) -> str:
    types = [node.type] if isinstance(node.type, TensorType) else node.type
    if any("float" in kind.dtype for kind in types):
        return _FLOAT
    return _INTEGER if node in known else _OTHER


def _label(*lines: str, side: bool = False) -> str:
    """A quoted string in which no character of a name means anything to Graphviz."""
    shown = (printable(line[:_LONGEST_LINE]) for line in lines)
    wrapped = (part for line in shown for part in textwrap.wrap(line, _LINE_WIDTH))
    escaped = [s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in wrapped]
    text = "".join(f"  {line}\\l" for line in escaped) if side else "\\n".join(escaped)
    return f'"{text}"'
