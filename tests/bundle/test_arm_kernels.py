"""A sample of the tests in `tests/kernels`, on NEON objects under QEMU.

Those tests describe a graph and call `check`. Here `check` runs the graph as a bundle.
Set RELAYQ_ALL_ARM_CASES=1 to run every case, and RELAYQ_ARM_TARGET for another target.
"""

import importlib.util
import inspect
import itertools
import os

import numpy as np
import pytest

import relayq
from relayq.export.bundle.planning import plan
from relayq.export.bundle.platforms import platform_for
from relayq.export.bundle.sizes import choose_sizes
from support import REPOSITORY
from support.bundles import Built, on_x86
from support.kernels import draw, module_of

pytestmark = [pytest.mark.slow, on_x86]  # on Arm itself, `tests/kernels` covers them
TARGET = os.environ.get("RELAYQ_ARM_TARGET", "cpu:neon-dot")
THREADS = 1 if TARGET == "wasm32" else 2
CASES_OF_EACH_TEST = 2


def cases_of(test):
    choices = []
    for mark in getattr(test, "pytestmark", []):
        if mark.name == "parametrize" and mark.args[0] != "target":
            names, values = mark.args
            rows = [(value,) for value in values] if isinstance(names, str) else values
            names = [names] if isinstance(names, str) else names
            choices.append([dict(zip(names, row, strict=True)) for row in rows])
    cases = [{k: v for part in p for k, v in part.items()} for p in itertools.product(*choices)]
    if os.environ.get("RELAYQ_ALL_ARM_CASES"):
        return cases
    rng, sample = np.random.default_rng(0), []
    for dtype in dict.fromkeys(case.get("dtype") for case in cases):
        alike = [case for case in cases if case.get("dtype") == dtype]
        sample += [alike[index] for index in rng.permutation(len(alike))[:CASES_OF_EACH_TEST]]
    return sample


def kernel_tests():
    for path in sorted(REPOSITORY.glob("tests/kernels/test_*.py")):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        for name, test in inspect.getmembers(module, inspect.isfunction):
            code = test.__code__
            if (
                name.startswith("test")
                and "check" in code.co_names
                and "target" in code.co_varnames
            ):
                for number, case in enumerate(cases_of(test)):
                    yield pytest.param(test, case, id=f"{name[5:]}-{number}")


KERNEL_TESTS = list(kernel_tests())


def test_the_sample_has_every_integer_kernel():
    names = " ".join(case.id for case in KERNEL_TESTS)
    wanted = "convolution depthwise dense pooling reductions lookup requantize quantize_and"
    assert [word for word in wanted.split() if word not in names] == []


@pytest.mark.parametrize(("test", "case"), KERNEL_TESTS)
def test_on_neon(test, case, tmp_path, monkeypatch):
    def check(outputs, rng, target, feed=None, tolerance=2e-5):
        mod, given = module_of(outputs), feed or {}
        arrays = [
            given[p.name] if p.name in given else draw(rng, p.shape, p.dtype)
            for p in mod.main.params
        ]
        names = [param.name for param in mod.main.params]
        expected = relayq.build(mod, target="reference").run(dict(zip(names, arrays, strict=True)))
        actual = Built(mod, tmp_path, target=target, threads=THREADS)(arrays)
        for got, want in zip(actual, expected.values(), strict=True):
            if want.dtype.kind == "f":
                largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)
            else:
                np.testing.assert_array_equal(got, want)
        planned = plan(mod.main, choose_sizes(mod.main, None), platform_for(target).isa, THREADS)
        return [step.description for step in planned.run.program.steps]

    monkeypatch.setitem(test.__globals__, "check", check)
    test(target=TARGET, **case)
