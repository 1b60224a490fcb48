"""Building a module, and calling the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayq.api.stream import Stream, spelled
from relayq.backend import CUDA, REFERENCE
from relayq.backend.guarded import compile_module
from relayq.errors import Error, PerformanceWarning, warn
from relayq.ir import Array, Function, IRModule, Node, Symbolic, require_module, verify
from relayq.passes.batching import BatchSignature
from relayq.passes.bind import BindParams
from relayq.passes.quantization.encodings import Encoding, border_encodings
from relayq.report.text import printable
from relayq.report.timing import Timing, median_timing
from relayq.runtime.executor import INTERPRETER, StepTime
from relayq.runtime.feeds import Signature
from relayq.runtime.state import State, pairs_of, with_state

# The interpreter is worth a warning when it takes this share of a call, and this many seconds.
_SLOW_SHARE, _SLOW_SECONDS = 0.25, 0.005
_EXECUTOR_KINDS = ("debug", "graph", "vm", "aot")


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output.

    Attributes:
        name: As in the source model.
        shape: A size that is not fixed is given by its name.
        dtype: NumPy's name for the element type.
        scale: For codes, else None. An array broadcasts against the tensor.
        zero_point: A code `q` stands for `(q - zero_point) * scale`.
    """

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    scale: float | Array | None = None
    zero_point: int | None = None


class Model:
    """A compiled module. It takes any size that its inputs allow, from any number of threads.

    An input is anything that NumPy or DLPack can read, in any memory order. Floats of any width
    are converted, and so are integers that fit. An integer array for a float input is refused,
    because it is most often an image that nobody scaled. One sample without its batch axis is a
    batch of one, where no other axis could be the missing one. A model whose inputs and outputs
    all start with a fixed 1 takes a larger batch, and runs each sample alone. Called with none of
    its state's inputs, a model acts as a new stream.

    It pickles as its module, target and thread count, for the same version of relayq.

    Attributes:
        inputs: A `TensorInfo` for each.
        outputs: The same.
    """

    def __init__(self, mod: IRModule, target: str, threads: int | None) -> None:
        main = mod.main
        self._recipe = (mod, target, threads)
        self._signature = BatchSignature(main, takes_device_arrays=target == CUDA)
        self._run = compile_module(mod, target, threads)
        self._output_names = main.output_names
        self._may_be_slow = target != REFERENCE and not getattr(self._run, "is_native", True)
        codes = border_encodings(mod)
        self.inputs = [_info(codes, node.label, node) for node in main.params]
        self.outputs = [
            _info(codes, *pair) for pair in zip(main.output_names, main.outputs, strict=True)
        ]
        zeros = {info.name: info.zero_point for info in self.inputs}
        self._state = State(main, pairs_of(mod), zeros)
        self._chunk_signature = Signature(self._state.chunk, takes_device_arrays=target == CUDA)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the graph's order. They are the caller's to keep."""
        if self._state.pairs and self._is_chunk((), feed):
            return self.stream().run(feed)
        outputs = self._outputs(self._signature.arrays(feed))
        return dict(zip(self._output_names, outputs, strict=True))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """One array, or a tuple of several."""
        if self._state.pairs and self._is_chunk(arrays, named):
            return self.stream()(*arrays, **named)
        signature = self._signature
        outputs = self._outputs(
            signature.mixed(arrays, named) if named else signature.ordered(arrays)
        )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stream(self, state: Mapping[str, Any] | None = None) -> Stream:
        """A caller that keeps the state. `state` gives first values for any of its inputs."""
        if not self._state.pairs:
            raise Error(
                "the model has no state: name the outputs that feed its inputs, as in "
                "build(..., state={output: input}), or import it with expose_state=True"
            )
        return Stream(self, {} if state is None else self._state.checked(state))

    def profile(self, feed: Mapping[str, Any], repeats: int = 10) -> Timing:
        """The time, rate and kernel of each step: medians over `repeats` runs, after a first.

        It prints as a table, and `.steps` has the rows. Timing a step adds about a microsecond to
        it. The kernel `interpreter` is NumPy; if such steps take over a quarter of a model's
        first call, and over 5 ms, that call gives a `PerformanceWarning`.
        """
        if self._state.pairs and self._is_chunk((), feed):
            return self.stream().profile(feed, repeats)
        arrays = self._signature.arrays(feed)
        return median_timing(lambda times: self._compute(arrays, times), repeats)

    def _is_chunk(self, arrays: Sequence[Any], named: object) -> bool:
        """Whether a call gives none of the state's inputs, and so is a stream's first."""
        if not isinstance(named, Mapping):
            return True
        is_few = len(arrays) + len(named) <= len(self._chunk_signature.names)
        return is_few and not any(name in named for name in self._state.names)

    def _outputs(self, arrays: Sequence[Array], times: list[StepTime] | None = None) -> list[Array]:
        if times is not None or not self._may_be_slow:
            return self._compute(arrays, times)
        times = []
        outputs = self._compute(arrays, times)
        self._may_be_slow = False
        _warn_if_interpreted(times)
        return outputs

    def _compute(self, arrays: Sequence[Array], times: list[StepTime] | None) -> list[Array]:
        if not self._signature.is_too_large(arrays):
            return self._run(arrays, times=times)
        parts = []
        for sample in self._signature.samples(list(arrays)):
            parts.append(self._run(sample, times=times))
            for name, first, last in zip(self._output_names, parts[0], parts[-1], strict=True):
                if last.shape != (1, *first.shape[1:]):
                    raise Error(
                        f"the model takes one sample at a time, and its output {name!r} has no "
                        f"row of one size for each of {len(arrays[0])} (sample {len(parts) - 1} "
                        f"gives the shape {last.shape}); call it for each sample"
                    )
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds it again, for its own processor."""
        return Model, self._recipe

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(spelled, side)) for side in (self.inputs, self.outputs))
        return printable(f"<relayq.Model ({inputs}) -> {outputs}>")


def build(
    mod: IRModule,
    params: Mapping[str, Any] | None = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    state: Mapping[str, str] | None = None,
) -> Model:
    """Compile a float or a quantized module. A new size of an input compiles nothing.

    Args:
        params: The weights of a float module.
        target: `"cpu"` is the best instruction set that this processor has. `"cpu:avx2"` and the
            like name one, and `"cpu:generic"` runs anywhere.
            `"cuda"` is an NVIDIA GPU, and `"reference"` the NumPy interpreter.
        threads: The most that one call uses, from 1 to 256. By default, every core that the
            process's affinity and its container's quota allow.
        state: Maps outputs to the inputs that they feed in a stream, in place of the module's own
            pairs. Those last through `save`, `load` and passes.
    """
    bound = verify(BindParams(params)(require_module(mod)))
    return Model(with_state(bound, state), target, threads)


@dataclass(frozen=True)
class _Executor:
    mod: IRModule | None
    target: str
    params: Mapping[str, Any] | None

    def evaluate(self, expr: Function | Node | None = None) -> Model:
        mod = self.mod if expr is None else IRModule.from_expr(expr)
        if mod is None:
            raise Error("there is nothing to evaluate: give create_executor a module")
        return build(mod, self.params, target=self.target)


def create_executor(
    kind: str = "debug",
    mod: IRModule | None = None,
    device: object = None,
    target: str = "llvm",
    params: Mapping[str, Any] | None = None,
) -> _Executor:
    """Relay's spelling of `build`. Every kind is the same here, and the target sets the device."""
    if kind not in _EXECUTOR_KINDS:
        raise Error(f"the executor kind {kind!r} is not one of {list(_EXECUTOR_KINDS)}")
    return _Executor(mod, "cpu" if str(target).partition(" ")[0] == "llvm" else target, params)


def _info(codes: Mapping[str, Encoding], name: str, node: Node) -> TensorInfo:
    shape = tuple(d.name or str(d) if isinstance(d, Symbolic) else d for d in node.shape)
    if name not in codes or node.dtype.startswith("float"):
        return TensorInfo(name, shape, node.dtype)
    scale, zero_point = codes[name]
    plain = scale.item() if scale is not None and scale.size == 1 else scale
    return TensorInfo(name, shape, node.dtype, plain, zero_point)


def _warn_if_interpreted(times: Sequence[StepTime]) -> None:
    slow = [step for step in times if step.kernel == INTERPRETER]
    seconds, total = (sum(step.seconds for step in steps) for steps in (slow, times))
    if seconds > max(_SLOW_SHARE * total, _SLOW_SECONDS):
        worst = max(slow, key=lambda step: step.seconds)
        message = (
            f"{seconds / total:.0%} of the time goes to operators that have no compiled kernel, "
            f"most of it to {printable(worst.name)}; model.profile(feed) lists them"
        )
        warn(message, PerformanceWarning)
