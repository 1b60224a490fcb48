"""Add a quantized operator from outside the package: `energy`, the sum of squares of each row."""

import numpy as np

import relayq
from relayq import extend


# An operator is one record: a type rule, and a meaning in NumPy. The interpreter can run it
# already. An "anchor" lets the elementwise operators after it join its kernel.
def energy_type(x):
    return x.with_shape((*x.shape[:-1], 1))


energy = extend.Op(
    "energy", energy_type, lambda x: np.square(x).sum(-1, keepdims=True), extend.Fusion.ANCHOR
)

# Its integer form takes uint8 codes and gives int32. A rule's keywords declare the attributes.
integer_energy = extend.Op(
    "qnn.energy",
    lambda codes, *, zero_point: energy_type(codes).with_dtype("int32"),
    lambda codes, *, zero_point: energy.evaluate(codes.astype(np.int32) - zero_point),
    extend.Fusion.ANCHOR,
)


# Annotate asks in what form the operator wants its inputs. Calibration then finds their scales.
@extend.annotate_rule(energy)
def wants_codes(node, context):
    return [extend.Need.CODES]


# Realize asks for the integer form. Giving None keeps the float one: here, if int32 could overflow.
@extend.realize_rule(energy)
def on_codes(node, inputs, context):
    (codes,), length = inputs, node.inputs[0].shape[-1]
    if not isinstance(codes, extend.Codes) or not isinstance(length, int) or length > 2**15:
        return None
    total = integer_energy(codes.node, zero_point=codes.qparams.zero_point)
    return extend.scaled(total, codes.qparams.scale**2, 0, length * 255**2)


# A kernel is a formula too. `m` has NumPy's functions, for vector registers.
@extend.row_kernel(integer_energy)
def energy_kernel(m, row, *, zero_point):
    def square(code):
        step = m.cast(code, "int32") - zero_point
        return step * step

    return row.sum(square)


# A pass is tested as text in, text out.
annotated = relayq.transform.Annotate(global_scale=16)(
    relayq.parse("def @main(%x: float32[2, 5]) { return energy(%x) }")
)
expected = relayq.parse("""def @main(%x: float32[2, 5]) {
  %codes = qnn.quantize(%x, 0.125, uint8[](128))
  return qnn.dequantize(qnn.energy(%codes, zero_point=128), float32[](0.015625))
}""")
relayq.assert_structural_equal(relayq.transform.Realize()(annotated).main, expected.main)

# Now use it after a dense layer, and compare the kernel with the interpreter and with float.
rng = np.random.default_rng(0)
weights = relayq.const(rng.normal(size=(256, 64)), "float32")
mod = relayq.IRModule.from_expr(energy(relayq.nn.dense(relayq.var("x", shape=("n", 64)), weights)))
calibration, x = rng.normal(size=(2, 512, 64))
qmod = relayq.quantize(mod, dataset=calibration)
model = relayq.build(qmod)
np.testing.assert_array_equal(model(x), relayq.build(qmod, target="reference")(x))

exact = relayq.build(mod, target="reference")(x)
print(model.profile({"x": x}))
print(f"SQNR: {10 * np.log10(np.sum(exact**2) / np.sum((model(x) - exact) ** 2)):.1f} dB")
