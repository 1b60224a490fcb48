"""Which of a trace's guards bear on its results. Many that concern a size of 1 do not."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from relayq.frontend.pytorch import internals
from relayq.frontend.pytorch.sizes import dynamic_size
from relayq.frontend.pytorch.tracing import is_internal

# Each combination of them costs a trace.
_MOST_SIZES = 2
_ASKS_FOR_SEVERAL = {("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2)}


def binding_guards(program: Any) -> list[tuple[Any, traceback.FrameSummary]]:
    """PyTorch's operators ask whether a size is 1 to choose strides, which a graph lacks."""
    size = dynamic_size(program)
    return [
        (guard, frame)
        for guard, frame in ([] if size is None else internals.guards(size))
        if not (is_internal(frame.filename) and _asks_for_several(guard))
    ]


def _asks_for_several(guard: Any) -> bool:
    above_one = {s: sympy.Dummy(integer=True, positive=True) + 1 for s in guard.free_symbols}
    if guard.xreplace(above_one) is sympy.true:
        return True
    if not guard.is_Relational:
        return all(map(_asks_for_several, guard.args))
    test = guard.reversed if guard.lhs.is_number else guard
    return (test.rel_op, test.rhs) in _ASKS_FOR_SEVERAL


def idle_guards(program: Any, trace: Callable[[], Any]) -> set[Any]:
    """The module's guards against a size of 1, if its other branches all give the same program.

    Libraries write `length > 1 and mask is None`. That leaves a guard even when there is a mask,
    and a model that kept it would refuse a single token for no reason.
    """
    found = {
        guard
        for guard, frame in binding_guards(program)
        if not is_internal(frame.filename) and _excludes_only_one(guard)
    }
    symbols = sorted(set().union(*(guard.free_symbols for guard in found)), key=str)
    if not found or len(symbols) > _MOST_SIZES:
        return set()
    counts = range(1, len(symbols) + 1)
    for ones in (part for count in counts for part in itertools.combinations(symbols, count)):
        if not _is_same_at(program, trace, dict.fromkeys(ones, sympy.Integer(1)), found):
            return set()
    return found


def _excludes_only_one(guard: Any) -> bool:
    return any(guard in (sympy.Ne(s, 1), s > 1, s >= 2) for s in guard.free_symbols)


def _is_same_at(
    program: Any, trace: Callable[[], Any], ones: Mapping[Any, Any], idle: set[Any]
) -> bool:
    answered = {guard for guard in idle if guard.free_symbols <= ones.keys()}

    def answer(question: Any) -> bool | None:
        about_one = _excludes_only_one(question) or _excludes_only_one(~question)
        asker = traceback.extract_stack(limit=3)[0].filename
        if about_one and question.free_symbols <= ones.keys() and not is_internal(asker):
            return bool(question.xreplace(ones))
        return None

    with contextlib.suppress(Exception):  # the module's code may raise anything on that branch
        with internals.answering(answer):
            other = trace()
        known = {guard for guard, _ in binding_guards(program)}
        guards = {guard for guard, _ in binding_guards(other)}
        return guards <= known - answered and _are_same(program, other)
    return False


def _are_same(a: Any, b: Any) -> bool:
    codes = [[part.code for part in p.graph_module.modules()] for p in (a, b)]
    return (
        codes[0] == codes[1]
        and a.call_spec == b.call_spec
        and a.constants.keys() == b.constants.keys()
        and all(torch.equal(a.constants[name], b.constants[name]) for name in a.constants)
    )
