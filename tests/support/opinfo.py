"""PyTorch's own samples of its operators, through `from_pytorch`.

    PYTHONPATH=tests python -m support.opinfo RESULTS.jsonl [OPERATOR ...]

Each sample must give PyTorch's values, shapes and types, or be refused. A run that is stopped goes
on from what its file holds. `pytest tests/pytorch -m slow` runs a seeded part.
"""

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import json
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import relayq
from support.torch_models import nn, torch

pytest.importorskip("expecttest")
pytree = torch.utils._pytree

DTYPES = ("float32", "int64", "bool")
RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
_IN_ONE_TRACE = 32
# The values of these are whatever the memory held.
_UNINITIALIZED = re.compile(r"(new_)?empty")


class Verdict(NamedTuple):
    sample: int
    outcome: str
    detail: str = ""


class Call(nn.Module):
    """One sample, as a module from its tensors to the operator's."""

    def __init__(self, operator, index, sample):
        super().__init__()
        self.operator, self.index = operator, index
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: type(x) is torch.Size
        )
        tensors = [leaf.detach() for leaf in self.leaves if torch.is_tensor(leaf)]
        self.example = list(map(_as_real, tensors))
        self.is_complex = [tensor.is_complex() for tensor in tensors]
        self.features = set(map(_feature, enumerate((sample.input, *sample.args))))
        self.features.update(map(_feature, sample.kwargs.items()))
        self.leaves = [Call if torch.is_tensor(leaf) else leaf for leaf in self.leaves]

    def forward(self, tensors):
        pairs = zip(tensors, self.is_complex, strict=True)
        given = (torch.view_as_complex(x) if is_complex else x for x, is_complex in pairs)
        leaves = [next(given) if leaf is Call else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.operator.op(first, *args, **kwargs))
        if self.operator.name == "topk":  # PyTorch leaves open which of equal values is first
            results[1] = first.gather(args[1] if args[1:] else -1, results[1])
        return [_as_real(result) for result in results if torch.is_tensor(result)]

    def expected(self, tensors):
        with torch.no_grad():
            return self(list(map(copy.deepcopy, tensors)))  # as views, where they are views

    def __str__(self):
        shapes = iter(f"<{str(t.dtype)[6:]}{list(t.shape)}>" for t in self.example)
        leaves = [next(shapes) if leaf is Call else leaf for leaf in self.leaves]
        return str(pytree.tree_unflatten(leaves, self.structure)).replace("'", "")


def _feature(argument):
    """An argument's place and value; for a tensor, its rank and whether it is empty."""
    return str(pytree.tree_map_only(torch.Tensor, lambda x: (x.ndim, not x.numel()), argument))


def _as_real(tensor):
    """Complex numbers may only be inside a module."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Calls(nn.Module):
    """Several samples in one trace, which costs little more than one. Errors name a sample."""

    def __init__(self, calls):
        super().__init__()
        self.samples = nn.ModuleList(calls)

    def forward(self, inputs, spare):
        """`spare` is the input of samples that have none, as those of `arange`."""
        return [call(tensors) for call, tensors in zip(self.samples, inputs, strict=True)]


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db  # noqa: PLC0415 - slow

    return {operator.full_name: operator for operator in op_db}


def calls_of(name, dtype):
    operator, dtype = operators()[name], getattr(torch, dtype)
    if dtype not in operator.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"):
        samples = operator.sample_inputs("cpu", dtype)  # PyTorch seeds each one
        return [Call(operator, index, sample) for index, sample in enumerate(samples)]


def judge(calls):
    """A verdict for each call, with every size fixed. What fails together is tried in parts."""
    if len(calls) > _IN_ONE_TRACE:
        return judge(calls[:_IN_ONE_TRACE]) + judge(calls[_IN_ONE_TRACE:])
    if not calls:
        return []
    try:
        return _judge_together(calls)
    except Exception as problem:
        if len(calls) == 1:
            return [_failure(calls[0], problem)]
        named = {calls[int(i)] for i in re.findall(r"'samples\.(\d+)", str(problem))}
        verdicts = [_failure(call, problem) for call in named]
        rest = [call for call in calls if call not in named]
        step = max(1, len(rest) if len(named) > 1 else len(rest) // 4)
        parts = (rest[start : start + step] for start in range(0, len(rest), step))
        return sorted(verdicts + [verdict for part in parts for verdict in judge(part)])


def _judge_together(calls):
    example = [call.example for call in calls], torch.zeros(1)
    model = _imported(Calls(calls), example, dynamic_shapes={})
    results = _run(model, pytree.tree_leaves(example))
    return [
        _compared(call, call.example, [v for k, v in results.items() if _owner(k) == position])
        for position, call in enumerate(calls)
    ]


def judge_with_free_batch(call):
    """The default import, run on the example and with other batches that PyTorch takes."""
    try:
        model = _imported(Calls([call]), ([call.example], torch.zeros(())))
        free = [tensor.shape[:1] == ("batch",) for tensor in model.inputs]
        verdict = _judge_run(model, call, call.example)
    except Exception as problem:
        return _failure(call, problem)
    for batch in (1, 2, 7) if any(free) else ():
        try:
            tensors = [
                t[torch.arange(batch) % len(t)] if is_free else t
                for t, is_free in zip(call.example, free, strict=False)
            ]
            call.expected(tensors)
        except Exception:  # this is no sample of the operator
            continue
        try:
            other = _judge_run(model, call, tensors)
        except Exception as problem:
            other = _failure(call, problem)
        if other.outcome == WRONG:
            return other._replace(detail=f"batch {batch}: {other.detail}")
    return verdict


def _judge_run(model, call, tensors):
    return _compared(call, tensors, list(_run(model, [*tensors, torch.zeros(())]).values()))


def _imported(module, example, **options):
    imported = relayq.frontend.from_pytorch(module.eval(), example, **options)
    return relayq.build(*imported, target="reference")


def _run(model, tensors):
    return model.run({i.name: t.numpy() for i, t in zip(model.inputs, tensors, strict=True)})


def _owner(output_name):
    return int(re.match(r"output(\d+)", output_name)[1])


def _failure(call, problem):
    if isinstance(problem, relayq.Error):
        return Verdict(call.index, REFUSED, str(problem)[:300])
    return Verdict(call.index, WRONG, f"{type(problem).__name__}: {problem!s:.200} for {call}")


def _compared(call, tensors, results):
    widened = (x.float() if x.dtype == torch.bfloat16 else x for x in call.expected(tensors))
    expected = [tensor.numpy(force=True) for tensor in widened]
    differences = [_difference(call, *pair) for pair in zip(expected, results, strict=False)]
    if len(expected) != len(results):
        differences = [f"{len(results)} results, not {len(expected)}"]
    difference = next(filter(None, differences), None)
    if difference is None:
        return Verdict(call.index, RIGHT)
    return Verdict(call.index, WRONG, f"{difference} for {call}")


def _difference(call, expected, actual):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if _UNINITIALIZED.match(call.operator.name):
        return None
    if expected.dtype.kind == "f":
        # A sum that cancels keeps the rounding of its larger terms.
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        rtol = max(1e-4, 2 * np.finfo(expected.dtype).eps)
        same = np.isclose(actual, expected, rtol, 1e-5 * min(largest, 100), equal_nan=True)
    else:
        same = actual == expected
    if np.all(same):
        return None
    return f"{actual[~same].flat[0]}, not {expected[~same].flat[0]}, in {np.sum(~same)} places"


def most_varied_first(calls):
    """In rounds: each takes the samples that have an argument which the round has not yet seen."""
    ordered, left = [], random.Random(0).sample(calls, len(calls))
    while left:
        seen, later = set(), []
        for call in left:
            (later if seen and call.features <= seen else ordered).append(call)
            seen |= call.features
        left = later
    return ordered


def sweep(calls, *, free_batch=False):
    with warnings.catch_warnings(action="ignore"), _quicker_exports():
        return list(map(judge_with_free_batch, calls)) if free_batch else judge(calls)


@contextlib.contextmanager
def _quicker_exports():
    """Each export lists all operators anew, and evaluates an annotation for every one of them."""
    with (
        mock.patch("torch._export.utils._collect_all_valid_cia_ops_for_namespace", _listed),
        mock.patch("torch._ops.Callable", defaultdict(object)),
    ):
        yield


_listed = functools.cache(torch._export.utils._collect_all_valid_cia_ops_for_namespace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--most", type=int, help="samples of each operator; the default is all")
    parser.add_argument("--free-batch", action="store_true", help="import with a dynamic batch")
    args = parser.parse_args()
    args.results.touch()
    rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    done = {(row["operator"], row["dtype"], v[0]) for row in rows for v in row["verdicts"]}
    operators()
    gc.freeze()  # each collection would walk through all of PyTorch
    for dtype, name in itertools.product(args.dtypes, args.operators or operators()):
        calls = most_varied_first(calls_of(name, dtype))[: args.most]
        if calls := [call for call in calls if (name, dtype, call.index) not in done]:
            verdicts = sweep(calls, free_batch=args.free_batch)
            rows.append({"operator": name, "dtype": dtype, "verdicts": verdicts})
            with args.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    return _summarize(rows)


def _summarize(rows):
    counts, names = defaultdict(Counter), defaultdict(set)
    for row in rows:
        names[row["dtype"]].add(row["operator"])
        for index, outcome, detail in row["verdicts"]:
            counts[row["dtype"]][outcome] += 1
            if outcome == WRONG:
                print(f"{row['operator']}, {row['dtype']}, sample {index}: {detail}")
    for dtype, count in counts.items():
        outcomes = ", ".join(f"{count[outcome]} {outcome}" for outcome in (RIGHT, REFUSED, WRONG))
        print(f"{dtype}: {len(names[dtype])} operators, {count.total()} samples, {outcomes}")
    return any(count[WRONG] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
