"""Small models that between them use what a release can save, and the writing of their files.

    python -m support.released FOLDER

Run that once for each release, with its `relayq` and with `tests` on the path. Never write a
folder again: its worth is that older code wrote it.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

import relayq
from support import qdq
from support.onnx_models import normal, parse_onnx

# A profile is kept for each of these.
PROFILED = ("equalized", "attention")
VOCABULARY = 128


def equalized():
    """Channels of very different sizes round a depthwise layer, a gate and an upsampling."""
    text = """g (float[n, 3, h, w] x) => (float[] y) {
        wide = Conv(x, first)
        a = Relu(wide)
        depthwise = Conv <group = 8, pads = [1, 1, 1, 1]> (a, planes)
        b = Relu(depthwise)
        c = Conv(b, gather)
        gate = Sigmoid(c)
        gated = Mul(c, gate)
        pooled = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (gated)
        y = ConvTranspose <strides = [2, 2]> (pooled, up)
    }"""
    sizes = np.geomspace(0.03, 6, 8, dtype=np.float32)[:, None, None]
    weights = {"first": normal(8, 3, 1, 1), "planes": normal(8, 1, 3, 3) * sizes[..., None] / 3}
    return parse_onnx(text, **weights, gather=normal(4, 8, 1, 1) / sizes, up=normal(4, 2, 2, 2))


def attention():
    """An embedding, and a transformer block whose norm has an outlier."""
    text = """g (int64[n, t] x) => (float[n, t, 8] y) {
        rows = Gather(table, x)
        normed = LayerNormalization(rows, gain)
        q = MatMul(normed, wq)
        v = MatMul(normed, wv)
        keys = Transpose <perm = [0, 2, 1]> (v)
        scores = MatMul(q, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, v)
        wide = MatMul(mixed, w1)
        curved = Gelu(wide)
        narrow = MatMul(curved, w2)
        y = Add(narrow, rows)
    }"""
    gain = np.float32([1, 1, 40, 1, 1, 1, 1, 1])
    first = {"wq": normal(8, 8) / 6 / gain[:, None], "wv": normal(8, 8).T / 3 / gain[:, None]}
    second = {"w1": normal(8, 16) / 3, "w2": normal(16, 8) / 4}
    return parse_onnx(text, 20, table=normal(VOCABULARY, 8), gain=gain, **first, **second)


def recurrent():
    text = """g (float[t, n, 4] x) => (float[] a, float[] last, float[] b, float[] c) {
        a, last = LSTM <hidden_size = 4> (x, w4, r4)
        b = GRU <hidden_size = 4, direction = "reverse", linear_before_reset = 1> (x, w3, r3)
        c = RNN <hidden_size = 4> (x, w1, r1)
    }"""
    weights = {f"w{gates}": normal(1, 4 * gates, 4) / 2 for gates in (1, 3, 4)}
    others = {f"r{name[1]}": weight[:, ::-1] for name, weight in weights.items()}
    return parse_onnx(text, **weights, **others)


def control():
    text = """g (float[n, 4] x) => (float[] y, float[] rows) {
        first = MatMul(x, w)
        y, rows = Loop (trips, , first) <body = b (int64 i, bool on, float[n, 4] state)
                => (bool still, float[] next, float[] row) {
            still = Identity(on)
            early = Less(i, two)
            row = If (early) <
                then_branch = t () => (float[] a) { a = MatMul(state, w) },
                else_branch = e () => (float[] c) { c = Neg(x) }
            >
            next = Tanh(row)
        }>
    }"""
    return parse_onnx(text, w=normal(4, 4) / 2, trips=3, two=2)


def assorted():
    """Operators with no integer form, sizes that depend on data, and a node left as ONNX."""
    text = """g (float[n, 4, 4, 4] x) => (float[] a, float[] b, float[] c, int64[] d, int64[] e,
                                          float[] f, int64[] g, float[] h, float[] i,
                                          float[] j, int64[] k) {
        normed = BatchNormalization(x, gain, gain, gain, gain)
        padded = Pad <mode = "reflect"> (normed, pads)
        larger = Resize <mode = "linear"> (padded, , scales)
        leaky = LeakyRelu <alpha = 0.2> (larger)
        a = ReduceMax(leaky, space)
        cut = Slice(x, last, first, last, back)
        summed = CumSum(cut, two)
        logs = LogSoftmax(summed)
        b = ReduceSum(logs, space)
        row = ReduceMin(x, space)
        c, d = TopK <axis = 1> (row, pair)
        large = Greater(x, limit)
        e = NonZero(large)
        f = Det(x)
        g = ArgMax <axis = 1> (row)
        soft = Softplus(row)
        root = Sqrt(soft)
        clipped = Clip(root, , limit)
        h = Pow(clipped, limit)
        shape = Shape(row)
        count = Cast <to = 1> (shape)
        i = Mod <fmod = 1> (count, limit)
        flipped = Transpose <perm = [0, 1, 3, 2]> (x)
        product = MatMul(x, flipped)
        framed = Pad(product, pads, limit)
        shares = Softmax <axis = 2> (framed)
        mean = ReduceMean(shares, last)
        j = Log(mean)
        most = ReduceMax <keepdims = 0> (e)
        k = Range(two, most, step)
    }"""
    cuts = {"last": [-1], "first": [0], "back": [-2], "two": 2, "pair": [2], "space": [2, 3]}
    others = {"pads": [0, 0, 1, 0, 0, 0, 0, 1], "scales": [1.0, 1.0, 2.0, 1.5], "limit": 2.25}
    return parse_onnx(text, gain=normal(4) ** 2 + 0.5, step=1, **cuts, **others)


def tokens(*shape, count):
    rng = np.random.default_rng(count)
    return [{"x": x} for x in rng.integers(0, VOCABULARY, (count, *shape))]


def cases():
    """By name: the model, the options (None for float), its calibration data, and another feed."""
    images = qdq.samples(1, 3, 12, 12, count=8), *qdq.samples(1, 3, 12, 12, count=1)
    small = qdq.samples(1, 3, 4, 4, count=48), *qdq.samples(2, 3, 3, 5, count=1)
    text = tokens(1, 6, count=48), *tokens(2, 3, count=1)
    steps = qdq.samples(5, 1, 4), *qdq.samples(3, 2, 4, count=1)
    rows = qdq.samples(3, 4), *qdq.samples(2, 4, count=1)
    shifts = {"calibrate_mode": "max", "weight_scale": "power2", "rounding": "TONEAREST"}
    return {
        "residual": (qdq.residual_network(), {}, *images),
        "equalized": (equalized(), {}, *small),
        "shifts": (equalized(), {**shifts, "symmetric": True, "skip": ["wide"]}, *small),
        "simulated": (equalized(), {"do_simulation": True}, *small),
        "partitioned": (qdq.residual_network(), {"partition_conversions": "enabled"}, *images),
        "attention": (attention(), {}, *text),
        "recurrent": (recurrent(), {}, *steps),
        "recurrent_float": (recurrent(), None, *steps),
        "control": (control(), {}, *rows),
        "assorted_float": (assorted(), None, [], *qdq.samples(2, 4, 4, 4, count=1)),
    }


def layer_facts(mod):
    """`relayq.layers` as plain data, but for the wording of the reasons."""
    fields = ("name", "op", "precision", "macs", "weight_scale", "input_scale", "input_zero_point")
    rows = relayq.layers(mod)
    return [[np.asarray(getattr(row, key)).tolist() for key in fields] for row in rows]


def by_ranges(mod, params, profile):
    """The mode whose scales follow from a profile's ranges, with no search to improve."""
    with warnings.catch_warnings(action="ignore", category=relayq.AccuracyWarning):
        return relayq.quantize(mod, params, profile=profile, calibrate_mode="max")


def write(folder):
    folder.mkdir()
    expected = {}
    for name, (model, options, calibration, feed) in cases().items():
        mod, params = relayq.frontend.from_onnx(model)
        if name in PROFILED:
            onnx.save(model, folder / f"{name}.onnx")
            profile = relayq.profile(mod, params, calibration[:2])
            profile.save(folder / f"{name}.yaml")
            expected[f"{name}.yaml"] = layer_facts(by_ranges(mod, params, profile))
        if options is None:
            mod = relayq.transform.BindParams(params)(mod)
        else:
            mod = relayq.quantize(mod, params, calibration, **options)
        relayq.save(mod, folder / f"{name}.rq")
        results = relayq.build(mod, target="reference").run(feed)
        np.savez_compressed(folder / f"{name}.npz", **feed, **results)
        expected[f"{name}.rq"] = layer_facts(mod)
    lines = (f"{json.dumps(name)}: {json.dumps(rows)}" for name, rows in expected.items())
    (folder / "layers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
