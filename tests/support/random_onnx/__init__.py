"""Seeded random ONNX graphs, with ONNX Runtime's results for them.

A step takes the builder, a float tensor and its shape at the first size. It gives the name of its
result, or None if it does not apply.
"""

from support.random_onnx import attention, formulas, layers, movement
from support.random_onnx.builder import GraphBuilder, session

# No step among these takes a decision, so a small error in its input stays small.
SMOOTH = (
    *[layers.convolution, layers.product, formulas.activation, formulas.arithmetic] * 3,
    *[movement.slice_, movement.reshape, movement.transpose, movement.join] * 2,
    layers.pool, formulas.norm, formulas.reduction, movement.pad, movement.resize,
)  # fmt: skip
EVERY = (
    *SMOOTH, *[attention.attention] * 2, movement.slice_, movement.choice, formulas.gelu,
    formulas.spelled_norm, formulas.integers, layers.recurrent, layers.control,
)  # fmt: skip


def draw(seed, steps=EVERY):
    """A builder, and the names of its outputs."""
    d = GraphBuilder(seed)
    wanted = d.between(2, 10)
    for _ in range(80):
        names = d.floats()
        d.propose(d.pick(*steps), names[-1] if d.chance(0.8) else d.pick(*names))
        if len(d.steps) == wanted:
            break
    while not _loads(d.model(d.steps)):  # its shape inference refuses a few steps that it can run
        d.steps.pop()
    extra = [d.pick(*d.steps) for _ in range(d.pick(0, 0, 1, 2))]
    return d, list(dict.fromkeys([d.steps[-1], *extra]))


def _loads(model):
    try:
        session(model)
    except Exception:  # its refusals share no narrower class
        return False
    return True
