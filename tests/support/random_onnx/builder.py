"""A graph that grows by proposal.

ONNX Runtime runs each proposed step at three sizes, and again on slightly different inputs. The
step is kept if its results are finite and stable. So no step needs a shape rule, only valid models
come out, and a difference in the last bit decides nothing.
"""

import numpy as np
import pytest
from onnx import helper, numpy_helper

SIZES = 3


def session(model):
    """Without the optimizer, so that each operator means what its own kernel does."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options)


def describe(name, array, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def reads(nodes):
    inner = (reads(attr.g.node) for node in nodes for attr in node.attribute)
    return {name for node in nodes for name in node.input}.union(*inner)


class GraphBuilder:
    """A graph under construction. `values[name]` is a tensor at each size, then its twins."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(13, 14, 17, 18, 19, 20, 21)
        self.nodes, self.initializers, self.steps = [], [], []
        self.values, self.inputs, self.count = {}, {}, 0
        rank = self.pick(2, 3, 3, 3, 4, 4, 4, 5)
        channels = rank - 1 if rank < 4 else 1
        first = [
            self.pick(1, 2, 3),
            *(self.pick(1, 2, 3, 4, 4, 5, 6, 8, 9) for _ in range(rank - 1)),
        ]
        first[channels] = self.pick(1, 3, 4, 6, 8, 8, 16, 17, 24, 33, 64, 70)
        chance = self.pick(0, 0.6, 0.9)
        free = [axis != channels and self.chance(chance) for axis in range(rank)]
        shape = [f"n{axis}" if free[axis] else size for axis, size in enumerate(first)]
        self.sizes = [
            {f"n{axis}": size for axis, size in enumerate(first)},
            {f"n{axis}": size + self.between(1, 5) for axis, size in enumerate(first)},
            {f"n{axis}": self.pick(1, 2, size) for axis, size in enumerate(first)},
        ]
        self.add_input("x", shape)
        if self.chance(0.4):
            self.add_input("y", [self.pick(size, size, size, 1) for size in shape])

    def add_input(self, name, shape):
        self.inputs[name] = shape
        arrays = [self.normal(*(sizes.get(n, n) for n in shape)) for sizes in self.sizes]
        self.values[name] = arrays + [x + self.normal(*x.shape) * np.float32(3e-6) for x in arrays]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def several(self, count, low, high):
        return [self.between(low, high) for _ in range(count)]

    def normal(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def axis(self, shape):
        return self.between(-len(shape), len(shape) - 1)

    def axes(self, shape):
        count = min(self.pick(1, 1, 2, 3), len(shape))
        return [int(a) - self.pick(0, len(shape)) for a in self.rng.permutation(len(shape))[:count]]

    def broadcastable(self, shape):
        tail = shape[self.between(0, len(shape)) :]
        return self.normal(*(self.pick(1, size) for size in tail))

    def partner(self, x):
        """A float tensor of the same rank, which may or may not fit."""
        rank = self.values[x][0].ndim
        return self.pick(*(name for name in self.floats() if self.values[name][0].ndim == rank))

    def floats(self):
        return [name for name, (v, *_) in self.values.items() if v.dtype == np.float32 and v.ndim]

    def fresh(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, value):
        array, name = np.asarray(value), f"c{len(self.initializers)}"
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def multi(self, kind, count, *operands, **attrs):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        names = [self.fresh() for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attrs))
        return names

    def op(self, kind, *operands, **attrs):
        return self.multi(kind, 1, *operands, **attrs)[0]

    def either(self, kind, a, b):
        return self.op(kind, *self.pick((a, b), (b, a)))

    def reduce(self, kind, x, axes, keepdims=1):
        if self.opset >= 18 or kind == "ReduceSum":
            return self.op(kind, x, axes, keepdims=keepdims)
        return self.op(kind, x, axes=axes, keepdims=keepdims)

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def positions(self, x, axis):
        return self.op("Range", 0, self.op("Gather", self.op("Shape", x), axis), 1)

    def dense(self, x, inputs, outputs):
        y = self.op("MatMul", x, self.normal(inputs, outputs) / np.sqrt(inputs))
        return self.either("Add", y, self.normal(outputs) / 3) if self.chance(0.7) else y

    def graph(self, nodes, inputs, outputs):
        read = reads(nodes)
        constants = [tensor for tensor in self.initializers if tensor.name in read]
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def model(self, outputs):
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed |= reads([node])
                nodes.append(node)
        inputs = [
            describe(name, self.values[name][0], shape) for name, shape in self.inputs.items()
        ]
        return self.graph(nodes[::-1], inputs, [describe(y, self.values[y][0]) for y in outputs])

    def feed(self, size):
        return {name: self.values[name][size] for name in self.inputs}

    def fresh_feed(self, size, rng):
        return {k: rng.standard_normal(v.shape).astype("f4") for k, v in self.feed(size).items()}

    def propose(self, step, x):
        marks = len(self.nodes), len(self.initializers)
        y = step(self, x, self.values[x][0].shape)
        results = self._try(self.nodes[marks[0] :], y) if y and y != x else None
        if results and all(map(is_usable, results[:SIZES], results[SIZES:])):
            self.values[y] = results
            self.steps.append(y)
        else:
            del self.nodes[marks[0] :], self.initializers[marks[1] :]

    def _try(self, nodes, y):
        read = sorted(reads(nodes).intersection(self.values))
        inputs = [describe(name, self.values[name][0]) for name in read]
        try:
            runner = session(self.graph(nodes, inputs, [helper.make_empty_tensor_value_info(y)]))
            feeds = ({name: self.values[name][i] for name in read} for i in range(2 * SIZES))
            results = [runner.run(None, feed)[0] for feed in feeds]
        except Exception:  # its refusals share no narrower class
            return None
        return results if len({result.ndim for result in results}) == 1 else None


def is_usable(x, twin):
    if not (x.ndim <= 5 and 0 < x.size <= 20_000 and x.shape == twin.shape):
        return False
    x, twin = x.astype(np.float64), twin.astype(np.float64)
    return np.abs(x).max() < 100 and np.abs(x - twin).max() < 2e-4 * max(np.abs(x).max(), 0.1)
