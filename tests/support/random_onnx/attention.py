"""Attention, with the masks that exporters write, and near misses."""

import numpy as np
from onnx import TensorProto

from support.random_onnx.movement import swapped

LOWEST = float(np.finfo(np.float32).min)


def attention(d, x, shape):
    if len(shape) < 2:
        return None
    rank, width, depth = len(shape), shape[-1], d.pick(2, 4, 8)
    memory = d.pick(x, x, d.partner(x))
    if rank == 3 and d.chance(0.7):
        heads = d.pick(1, 2, 3)
        shared = d.pick(heads, heads, 1)

        def split(source, count):
            y = d.op("Reshape", d.dense(source, width, count * depth), [0, 0, count, depth])
            return d.op("Transpose", y, perm=[0, 2, 1, 3])

        query, key, value, rank = split(x, heads), split(memory, shared), split(memory, shared), 4
    else:
        heads = 0
        query, key = d.dense(x, width, depth), d.dense(memory, width, depth)
        value = d.pick(memory, d.dense(memory, width, 5))
        if d.chance(0.2):  # learnt queries, as in attention pooling
            query = d.normal(d.pick(1, 3), depth)
    if d.chance(0.3):
        query = d.op("Mul", query, d.pick(0.5, -0.5))
    scores = raw = d.op("MatMul", query, swapped(d, key, rank))
    sized = d.op("MatMul", query, swapped(d, key, rank))  # so that only a mask reads the scores
    for _ in range(d.between(0, 3)):
        scores = masked(d, scores, d.pick(sized, sized, sized, raw), key, rank)
    weights = d.op("Softmax", scores, axis=d.pick(-1, -1, -1, -1, rank - 1, -2))
    if d.chance(0.3):
        weights = d.op("Where", d.op("IsNaN", weights), 0.0, weights)
    y = d.op("MatMul", weights, value)
    return d.op("Reshape", d.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]) if heads else y


def masked(d, scores, sized, key, rank):
    form = d.pick("scale", "where", "where", "add", "add", "subtract", "floor", "bias")
    if form == "scale":
        return d.op(d.pick("Mul", "Div"), scores, d.pick(2.0, 0.35, 8.0, -1.0))
    if form == "floor":
        return d.op("Max", scores, d.pick(LOWEST, LOWEST, -1e9, -1.0))
    rows, columns = d.op("Unsqueeze", d.positions(sized, -2), [1]), d.positions(sized, -1)
    if form == "bias":
        return d.either(
            "Add", scores, d.op("Cast", d.op("Sub", rows, columns), to=TensorProto.FLOAT)
        )
    padding = swapped(
        d, d.op("Greater", d.op("Slice", key, [0], [1], [-1]), d.pick(-0.5, 0.5)), rank
    )
    keep = d.pick(
        d.op("GreaterOrEqual", rows, columns), d.op("Greater", rows, columns), padding, padding,
        d.op("Less", rows, 2), d.op("And", padding, d.op("LessOrEqual", columns, rows)),
    )  # fmt: skip
    fill = d.pick(-np.inf, LOWEST, LOWEST, -1e9, -1e9, -1e4, -1e30, -100.0, 0.0)
    if form == "where":
        hide = d.op("Not", keep)
        return (
            d.op("Where", keep, scores, fill) if d.chance() else d.op("Where", hide, fill, scores)
        )
    if form == "subtract":
        return d.op("Sub", scores, d.op("Where", keep, 0.0, -fill))
    ones = d.op("Cast", keep, to=TensorProto.FLOAT)
    mask = d.pick(d.op("Where", keep, 0.0, fill), d.op("Mul", d.op("Sub", 1.0, ones), fill))
    return d.either("Add", scores, mask)
