"""relayq as an `onnx.backend.base.Backend`, for ONNX's test suite and for tools that take one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from relayq.api.model import build
from relayq.errors import Error
from relayq.frontend.onnx import import_model
from relayq.frontend.onnx.call import NeedsValues
from relayq.frontend.onnx.fallback import RANDOM
from relayq.frontend.onnx.loading import all_nodes
from relayq.ir import Array, IRModule

__all__ = [
    "Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device",
]  # fmt: skip


class BackendRep(base.BackendRep):
    """A prepared model.

    A module has fixed ranks. So when an input holds axes or steps, or has no declared shape, the
    import waits for `run`, and is repeated when that input changes.
    """

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self._proto, self._options = model, options
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in stored]
        self._names = [value.name for value in inputs]
        kinds = {
            value.name: value.type.tensor_type
            for value in inputs
            if value.type.HasField("tensor_type")
        }
        self._shapeless = [name for name, kind in kinds.items() if not kind.HasField("shape")]
        self._bound: set[str] = set()
        self._built_for: object = None
        # The module that the last run used.
        self.module: IRModule | None = None
        if not self._shapeless:
            self._try_to_build({})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a list in input order, a dict or one array, and give the outputs in order."""
        feed = self._feed(inputs)
        while self._built_for != self._key(feed):
            self._try_to_build(feed)
        results = self._model.run({k: v for k, v in feed.items() if k not in self._bound})
        names = [output.name for output in self._proto.graph.output]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))

    def _feed(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._names):
                raise Error(f"{len(values)} inputs were given; the model takes {self._names}")
            inputs = dict(zip(self._names, values, strict=True))
        if missing := [name for name in self._names if name not in inputs]:
            raise Error(f"no value was given for the inputs {missing}")
        return {name: np.asarray(value) for name, value in inputs.items()}

    def _key(self, feed: Mapping[str, Array]) -> object:
        values = {name: (feed[name].shape, feed[name].tobytes()) for name in self._bound}
        return values, [feed[name].shape for name in self._shapeless]

    def _try_to_build(self, feed: Mapping[str, Array]) -> None:
        shapes = {name: feed[name].shape for name in self._shapeless if name not in self._bound}
        constants = {name: feed[name] for name in self._bound}
        try:
            self.module, params = import_model(self._proto, shapes, constants=constants)
        except NeedsValues as request:
            self._bound |= request.names
        else:
            self._model = build(self.module, params, **self._options)
            self._built_for = self._key(feed)


class Backend(base.Backend):
    """Runs ONNX models in float. `prepare` passes `target` and `threads` on to `relayq.build`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise Error(f"the device {device!r} is not supported; use 'CPU'")
        if random := sorted({node.op_type for node in all_nodes(model.graph.node)} & {*RANDOM}):
            raise Error(
                f"the model draws random numbers in {', '.join(random)}, so its results cannot "
                "match another back end's; to run it all the same, use relayq.frontend.from_onnx"
            )
        return BackendRep(model, **{k: v for k, v in kwargs.items() if k in ("target", "threads")})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", typed, outputs), opset_imports=[opset]
        )
        # Declared output types bring float16 and float64 results back from float32.
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(feed)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
