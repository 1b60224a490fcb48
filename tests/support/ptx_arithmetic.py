"""What PTX's arithmetic instructions compute."""

import operator

import numpy as np

TYPES = {"pred": np.bool_, "f32": np.float32, "f64": np.float64} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}").type
    for letter, kind in ("bu", "uu", "si")
    for bits in (8, 16, 32, 64)
}
UNARY = {
    "mov": lambda x: x,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
}
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.fmin,
    "max": np.fmax,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "copysign": lambda a, b: np.copysign(b, a),
}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def compute(name, flags, read):
    """`read(i, kind)` gives the i-th source as that type."""
    kind = flags[-1]
    if name in UNARY:
        return UNARY[name](read(0, kind))
    if name in ("mul", "mad") and kind[0] != "f":
        return _integer_product(name, flags[0], kind, read)
    if name in BINARY:
        assert not {"rz", "rm", "rp", "sat"} & set(flags)
        return BINARY[name](read(0, kind), read(1, kind))
    return OTHERS[name](flags, kind, read)


def _integer_product(name, part, kind, read):
    bits = int(kind[1:])
    exact = read(0, kind).astype(object) * read(1, kind).astype(object)
    result = f"{kind[0]}{2 * bits}" if part == "wide" else kind
    product = ((exact >> bits if part == "hi" else exact) % 2**64).astype(np.uint64)
    return product.astype(TYPES[result]) + (read(2, result) if name == "mad" else 0)


def _fma(flags, kind, read):
    a, b, c = (read(i, kind).astype(np.longdouble) for i in range(3))
    exact = a * b + c
    nearest = exact.astype(TYPES[kind])
    lower = np.nextafter(nearest, TYPES[kind](-np.inf))
    return {"rn": nearest, "rm": np.where(nearest > exact, lower, nearest)}[flags[0]]


def _convert(flags, kind, read):
    if flags[0] == "pack":
        assert flags == ["pack", "sat", "u8", "s32", "b32"]
        high, low = (np.clip(read(i, "s32"), 0, 255).astype(np.uint32) for i in (0, 1))
        return read(2, "b32") << 16 | high << 8 | low
    x, target = read(0, kind), np.dtype(TYPES[flags[-2]])
    if flags[0] in ROUNDINGS:
        x = ROUNDINGS[flags[0]](x)
    if "sat" in flags:
        assert target.kind == "f"
        x = np.clip(np.nan_to_num(x), 0, 1)
    if x.dtype.kind == "f" and target.kind != "f":
        limits = np.iinfo(target)
        x = np.clip(np.nan_to_num(x).astype(np.longdouble), limits.min, limits.max)
    return x.astype(target)


def _compare(flags, kind, read):
    assert len(flags) == 2
    a, b, relation = read(0, kind), read(1, kind), flags[0]
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        return unordered == (relation == "nan")
    return np.where(unordered, relation.endswith("u"), getattr(operator, relation[:2])(a, b))


def _shift(shift):
    def apply(flags, kind, read):
        return shift(read(0, kind), np.minimum(read(1, "u32"), int(kind[1:])).astype(TYPES[kind]))

    return apply


def _extract(flags, kind, read):
    x, start, length = read(0, kind), *(read(i, "u32").astype(TYPES[kind]) for i in (1, 2))
    spare = int(kind[1:]) - length
    return x >> start << spare >> spare


def _insert(flags, kind, read):
    start, length = (read(i, "u32").astype(TYPES[kind]) for i in (2, 3))
    mask = (1 << length) - 1 << start
    return read(1, kind) & ~mask | read(0, kind) << start & mask


def _permute(flags, kind, read):
    assert flags == ["b32"]
    source = np.stack([read(0, kind), read(1, kind)], 1).view(np.int8)
    picks = read(2, kind).astype(int)[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(source, picks & 7, 1)
    return np.where(picks & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]


def _dp4a(flags, kind, read):
    a, b = (read(i, "b32").view(TYPES[f"{flags[i][0]}8"]).astype(np.int32) for i in (0, 1))
    return (a * b).reshape(-1, 4).sum(1, np.int32) + read(2, "s32")


def _dp2a(flags, kind, read):
    assert flags == ["lo", "s32", "s32"]
    a = read(0, "b32").view(np.int16).reshape(-1, 2).astype(np.int32)
    b = read(1, "b32").view(np.int8).reshape(-1, 4)[:, :2]
    return (a * b).sum(1, np.int32) + read(2, "s32")


OTHERS = {
    "fma": _fma,
    "cvt": _convert,
    "setp": _compare,
    "selp": lambda flags, kind, read: np.where(read(2, "pred"), read(0, kind), read(1, kind)),
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _permute,
    "dp4a": _dp4a,
    "dp2a": _dp2a,
}
