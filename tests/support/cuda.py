"""Checks of the CUDA back end against the reference interpreter."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.backend import guarded
from relayq.backend.cuda.binding import Bound
from relayq.ir import const
from relayq.ops import qnn
from relayq.runtime.shapes import bind_sizes
from support.kernels import draw, module_of, var, weights_for

slow_on_the_simulator = pytest.mark.parametrize(
    "gpu", [pytest.param("simulator", marks=pytest.mark.slow), "ptx", "hardware"], indirect=True
)


def layer_on(x, op, weight_shape, rng, **attrs):
    """A float layer, or its integer form if `x` holds codes."""
    if x.dtype != "float32":
        zero_point = int(rng.integers(1, 256)) if x.dtype == "uint8" else 0
        op, attrs = qnn.FORMS[op], attrs | {"zero_point": zero_point}
    return op(x, weights_for(rng, weight_shape, x.dtype), **attrs)


def check(outputs, rng=None, feed=None, tolerance=2e-5):
    """Integers must be equal, and floats close beside the largest. Gives the kernels that ran."""
    mod, feed = module_of(outputs), dict(feed or {})
    for param in mod.main.params:
        if param.name not in feed:
            feed[param.name] = draw(rng, param.shape, param.dtype)
    model = relayq.build(mod, target="cuda")
    assert_same(relayq.build(mod, target="reference").run(feed), model.run(feed), tolerance)
    return [step.description for step in program_of(model, feed).steps]


def assert_same(expected, actual, tolerance=0):
    assert actual.keys() == expected.keys()
    for got, want in zip(actual.values(), expected.values(), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f" and tolerance:
            scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def program_of(model, feed):
    """The one program of a model that runs wholly on the device, without running it."""
    run = model._run._run if isinstance(model._run, guarded._Guarded) else model._run
    assert run.is_native
    [stage] = run.native.values()
    sizes = {}
    bind_sizes(stage.program.inputs, [feed[x.name] for x in model.inputs], sizes)
    with stage.run._gpu.session():
        return Bound(stage.program, sizes, stage.run._gpu)


class DeviceInput:
    """An array in the GPU's memory, as CuPy and PyTorch present theirs."""

    def __init__(self, gpu, array):
        with gpu.session():
            self.memory = gpu.allocate(array.nbytes)
            gpu.upload(self.memory.handle, array)
            gpu.synchronize()
        described = {"shape": array.shape, "typestr": array.dtype.str, "strides": None}
        self.__cuda_array_interface__ = {"data": (self.memory.handle, False), **described}


def residual_network(rng):
    """A stem, a pool, a residual block with a depthwise layer, and a classifier."""

    def conv(x, outputs, size, groups=1):
        weights = draw(rng, (outputs, x.shape[1] // groups, size, size))
        window = {"padding": [(size // 2, size // 2)] * 2, "groups": groups}
        y = ops.conv(x, const(weights / weights[0].size ** 0.5), **window)
        return y + const(draw(rng, (outputs, 1, 1)) / 4)

    x = ops.relu(conv(var("image", ("batch", 3, 8, 8)), 16, 3))
    x = ops.max_pool(x, window=(2, 2), strides=(2, 2))
    x = ops.relu(x + conv(ops.relu(conv(x, 16, 3, groups=16)), 16, 1))
    features = ops.reshape(ops.mean(x, axes=(2, 3)), shape=x.shape[:2])
    return module_of(ops.dense(features, const(draw(rng, (10, 16)))))
