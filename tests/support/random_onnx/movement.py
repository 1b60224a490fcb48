"""Steps that move or pick values."""

import numpy as np

END = np.iinfo(np.int64).max


def reshape(d, x, shape):
    form, axis = d.pick("merge", "split", "flatten", "unsqueeze", "squeeze", "like"), d.axis(shape)
    front = axis % len(shape)
    if form == "merge":
        tail = [d.size(x, a) for a in range(front + 2, len(shape))]
        return d.op("Reshape", x, d.op("Concat", [0] * front + [-1], *tail, axis=0))
    if form == "split":
        tail = [d.size(x, a) for a in range(front + 1, len(shape))]
        parts = d.pick([2, -1], [-1, 2], [3, -1], [-1, 4], [1, -1])
        return d.op("Reshape", x, d.op("Concat", [0] * front + parts, *tail, axis=0))
    if form == "like":
        return d.op("Reshape", x, d.op("Shape", d.pick(*d.floats())))
    if form == "flatten":
        return d.op("Flatten", x, axis=axis)
    return d.op(form.title(), x, [axis])


def transpose(d, x, shape):
    return d.op("Transpose", x, perm=d.rng.permutation(len(shape)).tolist())


def swapped(d, x, rank):
    return d.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def computed_size(d, x, shape):
    size = d.size(x, d.axis(shape))
    for _ in range(d.between(0, 2)):
        kind = d.pick("Add", "Sub", "Div", "Mod", "Min", "Max", "Mul", "Neg", "float")
        if kind == "float":
            scaled = d.op(
                d.pick("Mul", "Div"), d.op("Cast", size, to=1), d.pick(0.5, 1.5, 3.0, 0.3)
            )
            size = d.op("Cast", d.op(d.pick("Floor", "Ceil", "Identity"), scaled), to=7)
        else:
            size = d.op(kind, size, *[[d.between(1, 4)]] * (kind != "Neg"))
    return size


def slice_(d, x, shape):
    axis = d.axis(shape)
    if d.chance(0.3):
        picks = d.pick(0, -1, [0], [1, 0], [-2, -1], [0, 2], [-1, 0], [[0, 1], [1, 0]], [0, 0])
        return d.op("Gather", x, picks, axis=axis)
    if d.chance(0.15):
        count = d.pick(2, 3)
        return d.pick(
            *d.multi(
                "Split", count, x, axis=axis, **{"num_outputs": count} if d.opset >= 18 else {}
            )
        )
    step = d.pick(1, 1, 1, 1, 2, 3, -1, -2)
    start = d.pick([0], [0], [1], [-1], [-2], [-3], [2], [END], computed_size(d, x, shape))
    far = [END if step > 0 else -END]
    end = d.pick([1], [2], [3], [-1], far, far, far, computed_size(d, x, shape))
    return d.op("Slice", x, start, end, [axis], [step])


def pad(d, x, shape):
    mode = d.pick("constant", "constant", "constant", "reflect", "edge")
    low = -1 if mode == "constant" and d.chance(0.2) else 0
    amounts = [
        d.between(low, 2) * (a % len(shape) > 1 or d.chance(0.2)) for a in range(2 * len(shape))
    ]
    if d.chance(0.2):  # up to a multiple, as Swin does
        extra = d.op("Mod", d.op("Neg", d.size(x, -1)), [d.pick(2, 4)])
        amounts = d.op("Concat", [0] * (2 * len(shape) - 1), extra, axis=0)
    return d.op("Pad", x, amounts, *d.pick([], [], [0.0], [1.5], [-4.0]), mode=mode)


def join(d, x, shape):
    form, axis = d.pick("concat", "concat", "concat", "tile", "expand", "token"), d.axis(shape)
    if form == "tile":
        return d.op("Tile", x, [d.pick(1, 1, 2) for _ in shape])
    if form == "expand":
        return d.op("Expand", x, d.op("Shape", d.pick(*d.floats())))
    if form == "token":
        sizes = [[1] if a == axis % len(shape) else d.size(x, a) for a in range(len(shape))]
        token = d.op(
            "Expand", d.pick(d.normal(1), d.normal(shape[-1])), d.op("Concat", *sizes, axis=0)
        )
        return d.op("Concat", token, x, axis=axis)
    return d.op("Concat", x, *(d.partner(x) for _ in range(d.pick(1, 1, 2))), axis=axis)


def resize(d, x, shape):
    if len(shape) != 4 or d.chance(0.2):
        if d.chance():
            return d.op("SpaceToDepth", x, blocksize=2)
        return d.op("DepthToSpace", x, blocksize=2, mode=d.pick("DCR", "CRD"))
    mapping = d.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    attrs = {
        "mode": d.pick("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": mapping,
        "nearest_mode": d.pick("floor", "round_prefer_floor"),
    }
    return d.op("Resize", x, "", [1.0, 1.0, d.pick(1.0, 2.0, 0.5), d.pick(2.0, 3.0, 1.5)], **attrs)


def choice(d, x, shape):
    form, axis = d.pick("where", "where", "argmax", "topk", "triangle", "embed"), d.axis(shape)
    if form == "where":
        return d.op("Where", d.op("Greater", d.partner(x), 0.1), x, d.pick(0.0, -3.0, d.partner(x)))
    if form == "triangle":
        return d.op("Trilu", x, d.between(-1, 1), upper=d.pick(0, 1))
    if form == "topk":
        return d.multi("TopK", 2, x, [d.pick(1, 2)], axis=axis, largest=d.pick(0, 1))[0]
    best = d.op("ArgMax", x, axis=axis, keepdims=int(form == "argmax"))
    if form == "embed":
        return d.op("Gather", d.normal(160, 8), best)
    return d.op("GatherElements", x, best, axis=axis)
