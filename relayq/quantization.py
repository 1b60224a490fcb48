"""Quantization in one call, and its passes joined to the compiled float kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from relayq.backend import compile_function
from relayq.errors import Error
from relayq.ir import Function, IRModule, require_module
from relayq.model import build
from relayq.passes.base import Pass, Sequential
from relayq.passes.bind import BindParams, BorrowParams
from relayq.passes.quantization.annotation.annotate import Annotate as BareAnnotate
from relayq.passes.quantization.annotation.annotate import require_float
from relayq.passes.quantization.calibration.budget import (
    Budget,
    MetricBudget,
    SqnrBudget,
    meet_budget,
)
from relayq.passes.quantization.calibration.calibrate import Calibrate as BareCalibrate
from relayq.passes.quantization.config import QConfig, qconfig
from relayq.passes.quantization.imported import PREQUANTIZED
from relayq.passes.quantization.layers import name_layers
from relayq.passes.quantization.methods import standalone
from relayq.passes.quantization.profiling.distribute import observe_on
from relayq.passes.quantization.profiling.naming import name_tensors
from relayq.passes.quantization.profiling.observe import observe, tensors_to_profile
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.realization.partition import partition_conversions
from relayq.passes.quantization.realization.realize import Realize as Realize
from relayq.passes.quantization.running import Runner
from relayq.passes.simplification import FoldConstant, Simplify

_NO_BUDGET = dict.fromkeys(("min_sqnr_db", "metric", "max_drop"))


class Annotate(BareAnnotate):
    """Mark each place where a value is rounded. Tensors that were built by hand get names."""

    def __call__(self, mod: IRModule) -> IRModule:
        mod = name_layers(require_module(mod))
        named = name_tensors(mod)
        # The names count operators, so `compare` finds the same ones only in a simplified graph.
        is_safe = named.main is mod.main or Simplify()(mod).main is mod.main
        return super().__call__(named if is_safe else mod)


class Calibrate(BareCalibrate):
    """Give an annotated module its scales, from a dataset or from a profile."""

    def __init__(
        self, dataset: Any = None, *, profile: Profile | None = None, **options: Any
    ) -> None:
        super().__init__(dataset, _compile, profile=profile, **options)
        if self.config.has_budget:
            raise Error("a budget runs the passes several times: give it to relayq.quantize")


class Smooth(standalone.Smooth):
    """Move range from the channels of dense layers' inputs into their weights, where it helps."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__(dataset, _compile, **options)


class Equalize(standalone.Equalize):
    """Even out the channels that pass between layers with static scales, where it helps."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__(dataset, _compile, **options)


class CorrectBias(standalone.CorrectBias):
    """Take off the mean error that a calibrated module's rounded weights make."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__(dataset, _compile, **options)


class RoundWeights(standalone.RoundWeights):
    """Round a calibrated module's weights with error feedback, where it helps."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        super().__init__(dataset, _compile, **options)


def quantize(
    mod: IRModule,
    params: Mapping[str, Any] | None = None,
    dataset: Any = None,
    *,
    profile: Profile | None = None,
    **options: Any,
) -> IRModule:
    """An int8 module with the weights bound, and the same inputs and outputs.

    `dataset` is any iterable of batches, and is read once. `options` are those of `qconfig`.
    """
    with qconfig(**options) as config, qconfig(**_NO_BUDGET):
        calibrate = Calibrate(dataset, profile=profile)
        blind = dataset is None and profile is None
        annotate = Annotate(calibrate_mode="global_scale") if blind else Annotate()
        realize = Sequential([Realize(), FoldConstant()])
    if PREQUANTIZED in require_module(mod).attrs:  # a model that came with its scales keeps them
        if config.has_budget:
            raise Error("a budget needs the float model, but this one was imported quantized")
        result = BindParams(params)(mod)
    else:
        weights = _borrowing(params)
        mod = _simplified(mod, weights)
        if config.has_budget:
            result = _within_budget(mod, annotate, calibrate, realize, config)
        else:
            result = Sequential([annotate, calibrate])(mod)
        result = weights.detached(result if config.do_simulation else realize(result))
    if config.partition_conversions == "disabled" or config.do_simulation:
        return result
    return partition_conversions(result, config.partition_conversions == "fully_integral")


def profile(
    mod: IRModule,
    params: Mapping[str, Any] | None,
    dataset: Any,
    *,
    executor: Executor | None = None,
) -> Profile:
    """What calibration keeps of a dataset, for `quantize(..., profile=...)` with any options.

    With an `executor`, the dataset is read here and its batches run on the executor's workers.
    """
    function = simplified(mod, params).main
    if executor is None:
        return observe(function, tensors_to_profile(function), dataset, _compile)
    on_one_core = functools.partial(compile_function, threads=1)
    return observe_on(executor, function, dataset, on_one_core)


def _within_budget(
    mod: IRModule, annotate: Pass, calibrate: Calibrate, realize: Pass, config: QConfig
) -> IRModule:
    """The calibrated module. Every trial of the search starts from one calibration."""
    if calibrate.dataset is None and not (calibrate.profile and calibrate.profile.samples):
        raise Error("a budget needs data: pass a dataset, or a profile that has its samples")
    metric, max_drop = config.metric, config.max_drop
    budget: Budget | None = None
    if metric is not None and max_drop is not None:  # first, so that a faulty metric fails soon
        budget = MetricBudget(lambda module: metric(build(module)), max_drop, mod, realize)
    calibrator = calibrate.calibrator(annotate(mod), any_floats=True)
    if budget is None:
        assert config.min_sqnr_db is not None
        budget = SqnrBudget(config.min_sqnr_db, calibrator.samples, realize, _compile)
    return meet_budget(budget, calibrator, _compile)


def simplified(mod: IRModule, params: Mapping[str, Any] | None) -> IRModule:
    """The float module that quantization starts from. It shares memory with `params`."""
    return _simplified(mod, _borrowing(params))


def _borrowing(params: Mapping[str, Any] | None) -> BorrowParams:
    if params is not None and not isinstance(params, Mapping):
        raise Error(
            f"params must map names to arrays, but is a {type(params).__name__}; "
            "if that is the calibration data, pass it as dataset=..."
        )
    return BorrowParams(params)


def _simplified(mod: IRModule, bind: Pass) -> IRModule:
    # Layers are named before simplification, so that their names do not depend on it.
    passes: list[Pass] = [require_float, bind, name_layers, Simplify(), name_tensors]
    return Sequential(passes)(mod)


def _compile(function: Function) -> Runner:
    return compile_function(function, "cpu", None)
