"""The options of quantization, and the block that sets them."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from relayq.errors import Error, suggest
from relayq.kernels.mcu.cores import CORES
from relayq.kernels.targets import BUNDLE_TARGETS
from relayq.ops.formats import FORMATS
from relayq.ops.qnn import ROUNDINGS

_PRECISIONS = tuple(dict.fromkeys(each.precision for each in FORMATS.values()))
_CHOICES: dict[str, tuple[Any, ...]] = {
    "calibrate_mode": ("auto", "max", "percentile", "kl_divergence", "mse", "global_scale"),
    "weight_scale": ("max", "power2"),
    "activation_scale": ("max", "power2", None),
    "target": (*BUNDLE_TARGETS, "cuda", "onnx"),
    "rounding": ROUNDINGS,
    "partition_conversions": ("disabled", "enabled", "fully_integral"),
    "nbit_input": (*range(2, 9), 16),
    "nbit_weight": tuple(range(2, 9)),
    "group_size": (None, 16, 32, 64, 128, 256),
    # Relay's defaults are the only types that the kernels have.
    "nbit_activation": (32,),
    "dtype_input": ("int8",),
    "dtype_weight": ("int8",),
    "dtype_activation": ("int32",),
}

# Halving it would cost a quarter of a bit, which gains more as 8 bits in the worst layers.
_USUAL_GROUP = 32


@dataclasses.dataclass(frozen=True)
class QConfig:
    """Checked options. `qconfig` says what each one means."""

    target: str = "cpu"
    calibrate_mode: str = "auto"
    global_scale: float = 8.0
    weight_scale: str = "max"
    activation_scale: str | None = None
    per_channel: bool = True
    symmetric: bool = False
    rounding: str = "UPWARD"
    skip: tuple[str, ...] = ()
    precision: tuple[tuple[str, str], ...] = ()  # pairs of a pattern and a precision
    min_sqnr_db: float | None = None
    metric: Callable[[Any], Any] | None = None
    max_drop: float | None = None
    bias_correction: bool = True
    error_feedback: bool = True
    smooth: bool = True
    rotate: bool = True
    equalize: bool = True
    row_scales: bool = True
    fold_preprocessing: bool = False
    do_simulation: bool = False
    skip_conv_layers: tuple[int, ...] = ()
    skip_dense_layer: bool = False
    debug_enabled_ops: tuple[str, ...] | None = None
    round_for_shift: bool = True
    partition_conversions: str = "disabled"
    nbit_input: int = 8
    nbit_weight: int = 8
    group_size: int | None = None
    calibrate_chunk_by: int = -1
    nbit_activation: int = 32
    dtype_input: str = "int8"
    dtype_weight: str = "int8"
    dtype_activation: str = "int32"

    def updated(self, **options: Any) -> QConfig:
        checked = {name: _checked(name, value) for name, value in options.items()}
        return dataclasses.replace(self, **checked)

    @property
    def departures(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {key: value for key, value in vars(self).items() if value != getattr(_DEFAULTS, key)}

    @property
    def has_budget(self) -> bool:
        """Nested blocks may each set a part of a budget, so it is checked when it is used."""
        if (self.metric is None) != (self.max_drop is None):
            raise Error("metric and max_drop make a budget together: pass both")
        if self.metric is not None and self.min_sqnr_db is not None:
            raise Error("a budget is min_sqnr_db, or metric with max_drop: pass only one of them")
        return self.metric is not None or self.min_sqnr_db is not None

    @property
    def power2_weights(self) -> bool:
        return self.weight_scale == "power2"

    @property
    def power2_activations(self) -> bool:
        return (self.activation_scale or self.weight_scale) == "power2"

    @property
    def shifts_only(self) -> bool:
        return self.power2_weights and self.power2_activations

    @property
    def strictly_integer(self) -> bool:
        """Whether the options ask for a model with no float arithmetic that it can do without."""
        partitioned = self.partition_conversions != "disabled"
        return (
            self.power2_weights
            or self.power2_activations
            or partitioned
            or self.for_microcontroller
        )

    @property
    def for_microcontroller(self) -> bool:
        """Whether the target is a microcontroller, which is quick with bytes alone."""
        return self.target in CORES

    @property
    def for_onnx(self) -> bool:
        """Whether another runtime will run it, which has kernels for a few patterns of QDQ."""
        return self.target == "onnx"

    @property
    def is_integral(self) -> bool:
        """Whether no search may leave a layer or a tensor in float."""
        return self.partition_conversions == "fully_integral" or self.for_microcontroller

    @property
    def adaptive(self) -> bool:
        """Whether per-row scales and float epilogues may be used where they are more accurate."""
        return self.calibrate_mode == "auto" and not self.strictly_integer

    @property
    def allows_rows(self) -> bool:
        return self.adaptive and self.row_scales and self.nbit_input >= 8

    @property
    def packs_weights(self) -> bool:
        """As with a budget, nested blocks may each set a part."""
        if self.group_size is not None and self.nbit_weight != 4:
            raise Error(f"group_size is for nbit_weight=4, not for nbit_weight={self.nbit_weight}")
        return self.nbit_weight == 4

    @property
    def weight_group(self) -> int | None:
        """How many packed weights share a scale. None is a whole filter."""
        is_free = self.calibrate_mode == "auto" and self.per_channel and not self.power2_weights
        return self.group_size or (_USUAL_GROUP if is_free else None)

    @property
    def byte_bits(self) -> int:
        """Of an activation that is stored as uint8."""
        return min(self.nbit_input, 8)

    def narrowed(self, bits: int) -> QConfig:
        """The options for an activation of uint8 that may have no more than `bits`."""
        return dataclasses.replace(self, nbit_input=bits) if bits < self.byte_bits else self


_DEFAULTS = QConfig()
_current: ContextVar[QConfig] = ContextVar("qconfig", default=_DEFAULTS)


def current_qconfig() -> QConfig:
    """The options in force in this thread. They are read-only."""
    return _current.get()


def qconfig(**options: Any) -> contextlib.AbstractContextManager[QConfig]:
    """Set the options of `quantize` for a `with` block. Blocks nest, and each thread has its own.

    Keyword Args:
        target: Where the result will run: `"cpu"` (default), `"onnx"`, `"cuda"` or a bundle's
            target. Only `"onnx"` and a Cortex-M change the formats. It still runs on every other.
        min_sqnr_db: A budget: every output reaches this SQNR in validation, with 1 dB to spare.
            It needs two different samples or more.
        metric: With `max_drop`, a budget in your own terms: a function from a built model to its
            score, higher being better. Each trial of the search calls it once.
        max_drop: The most that `metric` may fall from the float model's score, in its own units.
        skip: What to keep in float, as a string or a list. Each is tried as a layer's output or
            node (`"/layer1/conv1/Conv"`); a tensor, which stands for its layer; a kind of operator
            in any spelling (`"Conv"`, `"nn.conv2d"`); then a glob over those (`"/layer4/*"`). One
            that matches nothing is an error. Layers built by hand are `conv2d_0`, `dense_0`, ...
        precision: A dict from patterns, as for `skip`, to `"int8"`, `"int16"` or `"float32"`. The
            last pattern that matches wins, and the search decides the other layers.
        calibrate_mode: How an activation's range is chosen. `"max"` takes the extremes.
            `"percentile"` leaves out the largest magnitude in every 100,000. `"kl_divergence"`
            keeps the distribution best, and clips at most 0.2% of the values that are not zero.
            `"mse"` has the least squared error. `"auto"` (default) takes the best of those four
            for each tensor, with clipping counted four times, and alone applies the methods and
            the search. `"global_scale"` needs no data.
        global_scale: That mode's range is this, either side of zero. The default is 8.
        weight_scale: `"max"` (default), or `"power2"` to round scales up to powers of two.
        activation_scale: By default as `weight_scale`. With both `"power2"`, every rescale is a
            shift. With `"power2"` for weights alone, rescales can need slower 64-bit arithmetic.
        per_channel: A weight scale for each output channel (default), or one for the layer.
        symmetric: `True` gives every activation the zero point 128.
        rounding: Ties in a rescale go `"UPWARD"` (default), or away from zero: `"TONEAREST"`.
        round_for_shift: `False` makes shifts round down.
        nbit_input: 2 to 8 (default), or 16 for int16 activations throughout.
        nbit_weight: 2 to 8 (default). 4-bit weights are packed, and the others stored as bytes.
        group_size: How many 4-bit weights share a scale: 16, 32 (default), 64, 128 or 256. A named
            mode, `"power2"` or `per_channel=False` has no groups by default.
        row_scales: `False` rules out scales that are found at run time.
        smooth: `False` turns off SmoothQuant.
        rotate: `False` turns off Hadamard rotation.
        equalize: `False` turns off cross-layer equalization.
        bias_correction: `False` turns it off.
        error_feedback: `False` turns off GPTQ.
        fold_preprocessing: The result takes uint8 RGB or grey pixels, channels last, at its own
            size. It needs a dataset from `relayq.data.load`. A `metric` still sees a float input.
        partition_conversions: `"enabled"` adds three functions that, chained, compute `main`:
            `quantize_inputs`, `quantized_main` (uint8 to int32) and `dequantize_outputs`. With
            `"fully_integral"`, a float tensor in the second is an error. Layers take int16 only
            under 15 dB, and if only sums, products, clamps and means lie between them.
        do_simulation: Stop at the float graph with `simulated_quantize` nodes.
        skip_conv_layers: Indices among the `nn.conv2d` rows of `relayq.layers`. One past the last
            is ignored.
        skip_dense_layer: Keep every `nn.dense` in float.
        debug_enabled_ops: Quantize only these kinds of operator.
        calibrate_chunk_by: Relay's; accepted and not needed.
        nbit_activation: Relay's; only 32.
        dtype_input: Relay's; only `"int8"`.
        dtype_weight: The same.
        dtype_activation: Relay's; only `"int32"`.
    """
    return _scope({name: _checked(name, value) for name, value in options.items()})


@contextlib.contextmanager
def _scope(options: dict[str, Any]) -> Iterator[QConfig]:
    token = _current.set(current_qconfig().updated(**options))
    try:
        yield current_qconfig()
    finally:
        _current.reset(token)


def _checked(name: str, value: Any) -> Any:
    """An option's value in its one immutable spelling."""
    known = vars(_DEFAULTS)
    if name not in known:
        hint = suggest(name, known) or f"; the options are {', '.join(known)}"
        raise Error(f"there is no quantization option {name!r}{hint}")
    value = value.item() if isinstance(value, np.generic) else value
    if name in _CHOICES:
        return _choice(name, value)
    if name in ("min_sqnr_db", "metric", "max_drop"):
        return None if value is None else _budget_part(name, value)
    if name in ("skip", "debug_enabled_ops"):
        return known[name] if value is None else _sequence(name, value, str, "strings")
    if name == "precision":
        return _precisions(value)
    if name == "skip_conv_layers":
        indices = () if value is None else _sequence(name, value, numbers.Integral, "indices")
        _require(name, value, all(index >= 0 for index in indices), "indices counted from 0")
        return tuple(map(int, indices))
    if name == "global_scale":
        usable = isinstance(value, int | float) and 1e-30 < value < 1e30
        _require(name, value, usable, "a positive, finite number")
        return float(value)
    if name == "calibrate_chunk_by":
        _require(name, value, isinstance(value, int), "an integer")
        return value
    _require(name, value, isinstance(value, int) and value in (0, 1), "True or False")
    return bool(value)


def _precisions(value: Any) -> tuple[tuple[str, str], ...]:
    pairs = tuple(value.items()) if isinstance(value, Mapping) else value or ()
    expected = f"a dict from patterns to {', '.join(map(repr, _PRECISIONS))}"
    _require("precision", value, isinstance(pairs, tuple), expected)
    for pair in pairs:
        is_text = isinstance(pair, tuple) and list(map(type, pair)) == [str, str]
        _require("precision", value, is_text and pair[1] in _PRECISIONS, expected)
    return tuple(pairs)


def _budget_part(name: str, value: Any) -> Any:
    if name == "metric":
        _require(name, value, callable(value), "a function from a built model to its score")
        return value
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    _require(name, value, is_number and -1e300 < value < 1e300, "a finite number")
    _require(name, value, name != "max_drop" or value >= 0, "zero or more")
    return float(value)


def _choice(name: str, value: Any) -> Any:
    choices = _CHOICES[name]
    if isinstance(value, str | int | None) and value in choices:
        return value
    hint = suggest(value, map(str, choices)) if isinstance(value, str) else ""
    raise Error(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}{hint}")


def _sequence(name: str, value: Any, kind: type, what: str) -> tuple[Any, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(value) if several else (value,)
    _require(name, value, all(isinstance(item, kind) for item in items), f"a list of {what}")
    return items


def _require(name: str, value: Any, condition: bool, expected: str) -> None:
    if not condition:
        raise Error(f"{name} must be {expected}, not {value!r}")
