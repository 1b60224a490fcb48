"""Small `.tflite` files in each of the converter's forms, and LiteRT's results for them."""

import numpy as np
import pytest

pytest.importorskip("tflite")
flatbuffers = pytest.importorskip("flatbuffers")
litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

# The axis of the output channels in each layer's weights, which are its second input.
_LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
_FIXED_QPARAMS = {
    **dict.fromkeys(("SOFTMAX", "LOGISTIC"), (1 / 256, -128)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION"), (1 / 128, 0)),
}
_COMPUTING = {*_LAYERS, "ADD", "SUB", "MUL", "MEAN", "SUM", "PRELU", "LEAKY_RELU", "HARD_SWISH"}
_COMPUTING |= {"BATCH_MATMUL", "SQUARED_DIFFERENCE", "ABS", "RELU", "RELU6", "GELU", "EXP"}


def _made(name, /, **fields):
    table = getattr(schema, f"{name}T")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


def options(name, **fields):
    return getattr(schema.BuiltinOptions, f"{name}Options"), _made(f"{name}Options", **fields)


class Net:
    """A float graph. Its tensors are numbers; an array among an operator's inputs is a constant."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.sparse, self.handles = {}, set()
        self.values, self.inputs, self.operators, self.states = [], [], [], set()

    def normal(self, *shape, scale=1):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def input(self, *shape):
        self.inputs.append(self._tensor(self.normal(*shape)))
        return self.inputs[-1]

    def state(self, *shape):
        self.states.add(index := self._tensor(np.zeros(shape, np.float32)))
        return index

    def variable(self, name):
        told = options("VarHandle", container="", sharedName=name)
        self.handles.add(handle := self("VAR_HANDLE", options=told))
        return handle

    def pruned(self, dense, block):
        """In compressed rows of blocks, which are so many columns wide."""
        blocks = dense.reshape(len(dense), -1, block)
        kept = blocks.any(2)
        rows = {
            "format": schema.DimensionType.SPARSE_CSR,
            "arraySegmentsType": 1,
            "arraySegments": _made("Int32Vector", values=[0, *kept.sum(1).cumsum().tolist()]),
            "arrayIndicesType": 3,
            "arrayIndices": _made("Uint8Vector", values=kept.nonzero()[1].tolist()),
        }
        levels = {"denseSize": len(dense)}, rows, {"denseSize": block}
        levels = [_made("DimensionMetadata", **level) for level in levels]
        form = _made(
            "SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels
        )
        self.sparse[index := self._tensor(dense)] = blocks[kept], form
        return self("DENSIFY", index)

    def __call__(self, kind, *inputs, options=(0, None), count=1, dtype="float32"):
        inputs = [x if isinstance(x, int) else self._tensor(_narrow(x)) for x in inputs]
        outputs = [self._tensor(np.zeros((), dtype)) for _ in range(count)]
        self.operators.append((kind, inputs, outputs, options))
        return outputs[0] if count == 1 else outputs

    def _tensor(self, value):
        self.values.append(value)
        return len(self.values) - 1

    def file(self, form="float32"):
        """Its outputs are the tensors that nothing reads."""
        draft = litert.Interpreter(
            model_content=self.written("float32"),
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
        draft.allocate_tensors()
        for index in self.inputs:
            draft.set_tensor(index, self.values[index])
        draft.invoke()
        for index in (x for _, _, outputs, _ in self.operators for x in outputs):
            self.values[index] = draft.get_tensor(index)
        return self.written(form)

    def written(self, form):
        computed = {*self.inputs, *self.states, *(x for op in self.operators for x in op[2])}
        values, operators = list(self.values), list(self.operators)
        found = {} if form.startswith("float") else self._qparams(form)
        for index, (scale, zero_point, axis, dtype) in found.items():
            along = np.reshape(scale, [-1] + [1] * (values[index].ndim - 1 - axis))
            codes = np.rint(values[index] / along + zero_point).reshape(values[index].shape)
            values[index] = codes.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        for index, value in enumerate(self.values):
            if form == "float16" and index not in computed and value.dtype == "float32":
                operators.insert(0, ("DEQUANTIZE", [len(values)], [index], (0, None)))
                values.append(value.astype(np.float16))
                computed.add(index)
        read = {x for _, inputs, _, _ in operators for x in inputs}
        kinds = sorted({kind for kind, *_ in operators})
        graph = _made(
            "SubGraph",
            tensors=[self._described(n, x, found.get(n)) for n, x in enumerate(values)],
            inputs=self.inputs,
            outputs=[x for _, _, outputs, _ in operators for x in outputs if x not in read],
            operators=[_operator(kinds.index(kind), *rest) for kind, *rest in operators],
        )
        stored = (self.sparse.get(n, [x])[0] for n, x in enumerate(values))
        data = (None if n in computed else list(x.tobytes()) for n, x in enumerate(stored))
        buffers = [_made("Buffer", data=each) for each in (None, *data)]
        codes = list(map(_code, kinds))
        model = _made("Model", version=3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _described(self, index, value, qparams):
        kind = getattr(schema.TensorType, value.dtype.name.upper())
        tensor = _made("Tensor", name=f"t{index}", shape=value.shape, type=kind, buffer=index + 1)
        tensor.isVariable, tensor.sparsity = (
            index in self.states,
            self.sparse.get(index, [None])[-1],
        )
        tensor.type = schema.TensorType.RESOURCE if index in self.handles else kind
        if qparams:
            scale, zero_point, axis, _ = qparams
            tensor.quantization = _made(
                "QuantizationParameters",
                scale=np.ravel(scale).tolist(),
                zeroPoint=[zero_point] * np.size(scale),
                quantizedDimension=axis,
            )
        return tensor

    def _qparams(self, form):
        """For "dynamic" the weights alone, for "int8" by channel, and for "uint8" by tensor."""
        found, moved = {}, 128 * (form == "uint8")

        def fitted(index):
            low, high = min(self.values[index].min(), 0), max(self.values[index].max(), 1e-3)
            scale = np.float32((high - low) / 255)
            return found.setdefault(index, (scale, round(-low / scale) - 128 + moved, 0, form))

        for kind, inputs, outputs, _ in self.operators:
            if kind in _LAYERS:
                weights, axis = np.abs(self.values[inputs[1]]), _LAYERS[kind]
                others = tuple(n for n in range(weights.ndim) if n != axis)
                by_channel = form == "int8" or (form == "dynamic" and weights.ndim > 2)
                scale = weights.max(others if by_channel else None) / 127
                found[inputs[1]] = (
                    scale,
                    moved,
                    axis * by_channel,
                    "uint8" if moved else "int8",
                )
            if form == "dynamic":
                continue
            floats = [x for x in inputs if x >= 0 and self.values[x].dtype == "float32"]
            if kind in _LAYERS:
                data, *bias = (x for x in floats if x != inputs[1])
                found |= dict.fromkeys(bias, (fitted(data)[0] * scale, 0, 0, "int32"))
            first = fitted(floats[0])
            for index in (x for x in (*floats, *outputs) if self.values[x].dtype == "float32"):
                if kind in _FIXED_QPARAMS and index in outputs:
                    found[index] = (
                        _FIXED_QPARAMS[kind][0],
                        _FIXED_QPARAMS[kind][1] + moved,
                        0,
                        form,
                    )
                fitted(index) if kind in _COMPUTING else found.setdefault(index, first)
        self._input_qparams = found
        return found

    def feed(self, form):
        """The inputs that the ranges were taken from, for the file that was written last."""
        if "int8" not in form:
            return [self.values[x] for x in self.inputs]
        limits, found = np.iinfo(form), self._input_qparams
        codes = (np.rint(self.values[x] / found[x][0] + found[x][1]) for x in self.inputs)
        return [x.clip(limits.min, limits.max).astype(form) for x in codes]


def _narrow(x):
    x = np.asarray(x)
    return x.astype({"i": np.int32, "f": np.float32}.get(x.dtype.kind, x.dtype))


def _code(kind):
    number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
    fields = {"builtinCode": number, "deprecatedBuiltinCode": min(number, 127)}
    return _made("OperatorCode", customCode=kind, version=1, **fields)


def _operator(code, inputs, outputs, options):
    fields = dict(zip(("builtinOptionsType", "builtinOptions"), options, strict=True))
    return _made("Operator", opcodeIndex=code, inputs=inputs, outputs=outputs, **fields)


def by_litert(data, feed):
    """With its reference kernels."""
    resolver = litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for details, value in zip(interpreter.get_input_details(), feed, strict=True):
        interpreter.set_tensor(details["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details()]
