"""The header, the example program and the Makefile, from the templates beside this file."""

from __future__ import annotations

import json
import re
import string
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from relayq.errors import Error
from relayq.export.bundle.examples import Example
from relayq.export.bundle.native import Status
from relayq.export.bundle.spelling import (
    c_float,
    c_string,
    c_type,
    distinct_identifiers,
    field_names,
    identifier,
)
from relayq.export.bundle.statuses import Statuses
from relayq.export.bundle.tensors import Tensor
from relayq.ir.types import DTYPES

# The program could not have these names beside the bundle's other files.
_TAKEN_NAMES = ("main.c", "makefile", "gnumakefile", "clean")
_MEANINGS = {
    Status.OK: "success",
    Status.WRONG_PROCESSOR: "this processor lacks some of the instructions {features}",
    Status.WRONG_WEIGHTS: "the weights are damaged, or from another build",
    Status.NULL_POINTER: "a pointer is null",
    Status.MISALIGNED: "a pointer is not aligned",
    Status.SMALL_WORKSPACE: "the workspace is too small",
    Status.OVERLAP: "an output or the workspace overlaps other memory of the call",
    Status.NO_THREADS: "the pool is not started, or cannot have that many threads",
    Status.OUT_OF_RANGE: "an input is far beyond the calibrated range, so the outputs are clipped",
    Status.STATE_FULL: "the state has no room for what this call would add",
    Status.WRONG_STATE: "the state was not reset by this build, or has no such tensor",
}
# Lines between these two are for bundles that have the feature.
_SECTION = re.compile(r"^@if (\w+)\n(.*?)^@end \1\n", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Bundle:
    """What `to_bundle` wrote. Sizes are in bytes."""

    folder: Path
    name: str
    architecture: str
    system: str  # empty for WebAssembly and for a microcontroller
    features: tuple[str, ...]
    max_threads: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    sizes: dict[str, int]  # the bound of each that a call gives
    gives_shapes: bool  # whether a call has a last argument for the tensors' actual shapes
    state: dict[str, str]  # the input that each of these outputs feeds
    code_size: int
    weights_size: int  # 0 if they are embedded
    workspace_size: int
    state_size: int
    pool_size: int
    flash_size: int  # the code, and the weights wherever they are
    stack_size: int | None = None  # the most that a call takes, on a microcontroller
    kept: tuple[str, ...] = ()  # of the example's files, those that are the user's

    @property
    def ram_size(self) -> int:
        """All that the caller provides for one call, or one step, but for its stack."""
        tensors = sum(x.nbytes for x in self.inputs if x.name not in self.state.values())
        tensors += sum(x.nbytes for x in self.outputs if x.name not in self.state)
        return self.workspace_size + self.state_size + self.pool_size + tensors


class _Template(string.Template):
    delimiter = "@"  # Make has its own use for "$"


def prefix_for(name: str) -> str:
    """What a bundle's C names start with."""
    valid = isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII)
    if not valid:
        raise Error(
            f"a bundle's name is up to 100 letters, digits, '_', '-' and '.', and starts with a "
            f"letter or a digit; {name!r} is not"
        )
    if name.lower() in _TAKEN_NAMES:
        raise Error(f"a bundle cannot be named {name!r}: its Makefile needs that name")
    return identifier(name if name[0].isalpha() else f"model_{name}")


def sources(bundle: Bundle, statuses: Statuses, example: Example) -> dict[str, bytes]:
    """The text of each file, by its name."""
    prefix = prefix_for(bundle.name)
    upper = prefix.upper()
    sides = {"input": bundle.inputs, "output": bundle.outputs}
    names = {side: distinct_identifiers(t.name for t in sides[side]) for side in sides}
    ends = [(side, *pair) for side in sides for pair in zip(names[side], sides[side], strict=True)]
    state = {"input": [*bundle.state.values()], "output": [*bundle.state]}
    chunk = [end for end in ends if end[2].name not in state[end[0]]]
    sizes = list(zip(field_names(bundle.sizes), bundle.sizes.items(), strict=True))
    arguments = [f"tensors[{index}]" for index in range(len(ends))]
    arguments = ["&sizes"] * bool(sizes) + arguments + ["&shapes"] * bundle.gives_shapes
    texts = list(_status_texts(bundle, statuses))
    tensors = [
        {"name": x.name, "shape": x.shape, "itemsize": np.dtype(x.dtype).itemsize} for *_, x in ends
    ]
    description = {
        "tensors": tensors,
        "sizes": [(field, most) for field, (_, most) in sizes],
        "statuses": {number: text for _, number, text in texts},
    }
    functions = ["check", "run", *["shapes_for"] * bool(sizes)]
    functions += ["step", "reset_state", "read_state"] * bool(bundle.state)
    fields = {
        **vars(bundle),
        **example.fields,
        "prefix": prefix,
        "PREFIX": upper,
        "features": ", ".join(bundle.features) or "no extension",
        "tensor_arrays": "\n".join(
            f"static {c_type(x.dtype)} {side}_{name}"
            f"[ROOM({upper}_{side.upper()}_{name.upper()}_ELEMENTS)];"
            for side, name, x in ends
        ),
        "tensor_names": ", ".join(f"{side}_{name}" for side, name, _ in ends),
        "input_count": len(bundle.inputs),
        "output_count": len(bundle.outputs),
        "max_rank": max([1, *(len(tensor.shape) for *_, tensor in ends)]),
        "types": ",\n".join(f"    {upper}_TYPE_{dtype.upper()}" for dtype in DTYPES),
        "statuses": ",\n".join(f"    {upper}_STATUS_{s.name} = {s.value}" for s in Status),
        "status_texts": "\n".join(
            f"    case {upper}_STATUS_{case}: return {c_string(text)};" for case, _, text in texts
        ),
        "tensor_macros": "\n\n".join(_macros(upper, n, *end) for n, end in enumerate(ends)),
        "parameters": _parameters(bundle, prefix, ends),
        "step_parameters": _parameters(bundle, prefix, chunk),
        "arguments": "".join(f", {argument}" for argument in arguments),
        "script_arguments": "".join(f", {argument.lstrip('&')}" for argument in arguments),
        "description": json.dumps(description, indent=2),
        "exports": " ".join(f"--export={prefix}_{function}" for function in functions),
        "size_option": "s:" * bool(sizes),
        "first_size": "size_of(i)" if sizes else f"{prefix}_tensor(i)->size",
        "size_macros": "\n".join(
            f"#define {upper}_MAX_SIZE_{field.upper()} {most}" for field, (_, most) in sizes
        ),
        "size_fields": "\n".join(f"    int64_t {field};" for field, _ in sizes),
        "size_rows": "\n".join(
            f"    {{{c_string(field)}, &sizes.{field}, {upper}_MAX_SIZE_{field.upper()}}},"
            for field, _ in sizes
        ),
        "shape_fields": "\n".join(
            f"    int64_t {side}_{name}[{len(tensor.shape) or 1}];" for side, name, tensor in ends
        ),
        "shape_rows": "\n".join(f"    shapes.{side}_{name}," for side, name, _ in ends),
        "state_rows": "\n".join(
            f" *   {c_string(output)} feeds {c_string(input)}"
            for output, input in bundle.state.items()
        ),
        "scale_arrays": "".join(_scale_array(upper, *end) for end in ends),
        "rows": "".join(_row(upper, *end) for end in ends),
    }
    files = {"header.h": f"{bundle.name}.h"} | {x: x.rpartition("/")[2] for x in example.templates}
    templates = resources.files(__package__) / "templates"
    return {
        file: _filled((templates / template).read_text("utf-8"), fields).encode()
        for template, file in files.items()
    }


def _filled(template: str, fields: Mapping[str, object]) -> str:
    while _SECTION.search(template):
        template = _SECTION.sub(lambda found: found[2] if fields[found[1]] else "", template)
    return _Template(template).substitute(fields)


def _parameters(bundle: Bundle, prefix: str, ends: Sequence[tuple[str, str, Tensor]]) -> str:
    parameters = [f"const {prefix}_sizes *sizes"] * bool(bundle.sizes)
    parameters += (
        f"{'const ' * (side == 'input')}{c_type(tensor.dtype)} *{side}_{name}"
        for side, name, tensor in ends
    )
    parameters += [f"{prefix}_shapes *shapes"] * bundle.gives_shapes
    return "".join(f",\n    {parameter}" for parameter in parameters)


def _status_texts(bundle: Bundle, statuses: Statuses) -> Iterator[tuple[str, int, str]]:
    """Each one's name in C, its number and its text."""
    features = ", ".join(bundle.features)
    yield from ((x.name, x.value, text.format(features=features)) for x, text in _MEANINGS.items())
    for first, causes in statuses.texts.items():
        yield from ((f"{first.name} + {n}", first + n, text) for text, n in causes.items())


def _macros(upper: str, index: int, side: str, name: str, tensor: Tensor) -> str:
    macros = {
        "NAME": c_string(tensor.name),
        "INDEX": index,
        "TYPE": f"{upper}_TYPE_{tensor.dtype.upper()}",
        "RANK": len(tensor.shape),
        "SHAPE": _braced(list(map(str, tensor.shape))),
        "ELEMENTS": tensor.elements,
        "SIZE": tensor.nbytes,
    }
    if tensor.scale_axis is not None:
        macros |= {"SCALES": _braced(list(map(c_float, tensor.scales))), "AXIS": tensor.scale_axis}
    elif tensor.scales:
        macros["SCALE"] = c_float(tensor.scales[0])
    if tensor.scales:
        macros["ZERO_POINT"] = f"({tensor.zero_point})"
    if tensor.pictures:
        macros["PICTURES"] = c_string(tensor.pictures.text)
        for key, values in ("GAIN", tensor.pictures.gain), ("OFFSET", tensor.pictures.offset):
            macros[f"PIXEL_{key}"] = _braced(list(map(c_float, values)))
    stem = f"{upper}_{side}_{name}".upper()
    return "\n".join(f"#define {stem}_{key} {value}" for key, value in macros.items())


def _scale_array(upper: str, side: str, name: str, tensor: Tensor) -> str:
    stem = f"{upper}_{side}_{name}".upper()
    values = f"{{{stem}_SCALE}}" if tensor.scale_axis is None else f"{stem}_SCALES"
    return f"    static const float {side}_{name}[] = {values};\n" if tensor.scales else ""


def _row(upper: str, side: str, name: str, tensor: Tensor) -> str:
    stem = f"{upper}_{side}_{name}".upper()
    cells = [f"{stem}_{key}" for key in ("NAME", "TYPE", "RANK", "SHAPE", "SIZE")]
    axis = -1 if tensor.scale_axis is None else f"{stem}_AXIS"
    scales = f"{side}_{name}, {len(tensor.scales)}, {axis}, {stem}_ZERO_POINT"
    cells.append(scales if tensor.scales else "NULL, 0, -1, 0")
    return "        {" + ",\n         ".join(cells) + "},\n"


def _braced(items: Sequence[str]) -> str:
    """C has no empty initializer."""
    return "{" + " \\\n    ".join(textwrap.wrap(", ".join(items) or "0", 72)) + "}"
