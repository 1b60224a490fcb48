"""Small float modules, their data, and the passes of quantization one by one."""

import numpy as np

import relayq
from relayq import ops
from relayq.ir import dims, verify
from relayq.transform import Annotate, Calibrate, Realize
from support import sqnr_db
from support.graphs import module, weights

IMAGE = "%x: float32[1, 4, 6, 6]"
ROWS = "%x: float32[3, 8]"


def conv(x, seed=0, inputs=4, outputs=4):
    """The text of a pointwise convolution with a bias."""
    weight, bias = weights(outputs, inputs, 1, 1, seed=seed), weights(outputs, 1, 1, seed=seed)
    return f"add(nn.conv({x}, {weight}), {bias})"


def dense(x, seed=0, inputs=8, outputs=8):
    weight, bias = weights(outputs, inputs, seed=seed), weights(outputs, seed=seed)
    return f"add(nn.dense({x}, {weight}), {bias})"


def residual_network():
    """Every kind of step that a ResNet has, with a projection shortcut and a plain one."""
    return module(
        "%x: float32[n, 4, 6, 6]",
        f"""
        %stem = nn.max_pool(nn.relu({conv("%x")}), window=[2, 2])
        %first = nn.relu(add({conv(f"nn.relu({conv('%stem', 1)})", 2)}, {conv("%stem", 3)}))
        %second = nn.relu(add({conv("%first", 4)}, %first))
        %pooled = reshape(mean(%second, axes=[2, 3]), shape=[<n>, 4])
        %logits = {dense("%pooled", inputs=4)}
        return %logits
        """,
    )


def dataset(mod, count=16, seed=0):
    """Feeds of normal values; symbolic sizes are 1."""
    rng = np.random.default_rng(seed)

    def draw(param):
        shape = [dims.substitute(dim, dict.fromkeys(dims.symbols(dim), 1)) for dim in param.shape]
        return rng.normal(size=shape).astype(param.dtype)

    return [{param.name: draw(param) for param in mod.main.params} for _ in range(count)]


def calibrated(mod, feeds=None, **options):
    with relayq.qconfig(**options):
        return verify(Calibrate(feeds or dataset(mod))(Annotate()(mod)))


def realized(mod, feeds=None, **options):
    return verify(Realize(**options)(calibrated(mod, feeds, **options)))


def outputs(mod, feeds):
    """Each output, stacked over the feeds."""
    results = [ops.interpret(mod.main, [feed[p.name] for p in mod.main.params]) for feed in feeds]
    return [np.stack(values) for values in zip(*results, strict=True)]


def agreement_db(expected, actual, feeds=None):
    """The SQNR of the worst output of one module against another's."""
    feeds = feeds or dataset(expected)
    return min(map(sqnr_db, outputs(expected, feeds), outputs(actual, feeds)))


def nodes_of(mod, op):
    return [node for node in mod.main.nodes if node.op is op]


def float_steps(mod):
    """The operators that give float tensors. An all-integer network has only its last step."""
    computed = (node for node in mod.main.nodes if node.inputs and not isinstance(node.type, tuple))
    return [node.op.name for node in computed if node.dtype == "float32"]


def precisions(mod):
    return [row.precision for row in relayq.layers(mod)]
