"""ONNX's node tests, run through `relayq.onnx_backend`, and the table that reports them.

`python -m support.onnx_suite`, run in `tests/`, rewrites the tables in docs/operators.md, from the
reference target. `pytest -m slow tests/frontend` runs the same tests on the CPU target too.
"""

import functools
import warnings
from collections import Counter, defaultdict

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import relayq
from relayq import onnx_backend
from relayq.frontend.onnx import fallback, functions
from relayq.frontend.onnx.call import CONVERTERS
from relayq.ir.types import DTYPES
from support import REPOSITORY

PAGE = REPOSITORY / "docs/operators.md"
MARKER = "<!-- The rest is generated. -->\n"
OUTCOMES = {
    "own": "pass on our own operators",
    "fallback": "pass through the fallback",
    "refused": "refused",
    "wrong": "wrong",
}
_PLAIN = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in DTYPES}


@functools.cache
def cases():
    """Those on plain numeric tensors in the default domain, without the expanded ones."""
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases(None)
    return [
        case
        for case in everything
        if "_expanded" not in case.name
        and not any(node.domain for node in case.model.graph.node)
        and all(
            value.type.tensor_type.elem_type in _PLAIN
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, target):
    try:
        prepared = onnx_backend.prepare(case.model, target=target, threads=1)
        for inputs, outputs in case.data_sets:
            results = prepared.run(list(map(_array, inputs)))
            for got, want in zip(results, map(_array, outputs), strict=True):
                alike = (got.shape, got.dtype) == (want.shape, want.dtype)
                if not (alike and np.allclose(got, want, case.rtol, case.atol, equal_nan=True)):
                    return "wrong"
    except relayq.Error:
        return "refused"
    return "fallback" if "onnx.reference(" in repr(prepared.module) else "own"


@functools.cache
def outcomes(target):
    with warnings.catch_warnings(action="ignore", category=relayq.PerformanceWarning):
        return {case.name: outcome(case, target) for case in cases()}


def _route(op_type):
    if op_type in CONVERTERS:
        return "converter"
    if not fallback.can_run(op_type, onnx.defs.onnx_opset_version()):
        return "unsupported"
    return "definition" if functions.is_defined(onnx.defs.get_schema(op_type)) else "fallback"


def version():
    return "onnx " + ".".join(onnx.__version__.split(".")[:2])


def report():
    """The generated part of the page."""
    results, counts = outcomes("reference"), defaultdict(Counter)
    for case in cases():
        counts[results[case.name]][case.model.graph.node[-1].op_type] += 1
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    routes = defaultdict(list)
    for name in sorted(standard | CONVERTERS.keys()):
        domain, _, op_type = name.rpartition(".")
        routes[_route(name) + (domain and f", `{domain}`")].append(op_type)
    lines = [
        f"Of the {len(results):,} in {version()} on plain numeric tensors, without `_expanded`:",
        "",
        "| Outcome | Tests | Operators |",
        "| --- | --- | --- |",
        *(_outcome_row(key, counts[key], len(results)) for key in OUTCOMES),
        "",
        "| Route | Operators |",
        "| --- | --- |",
        *(f"| {route} | {', '.join(names)} |" for route, names in sorted(routes.items())),
    ]
    return "\n" + "\n".join(lines) + "\n"


def _outcome_row(key, counts, total):
    names = ", ".join(sorted(counts)) if key != "own" else ""
    return f"| {OUTCOMES[key]} | {counts.total():,} ({counts.total() / total:.1%}) | {names} |"


if __name__ == "__main__":
    written, _ = PAGE.read_text(encoding="utf-8").split(MARKER)
    PAGE.write_text(written + MARKER + report(), encoding="utf-8")
