"""Quantization in one call, and the passes as users call them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from relayq.api.model import build
from relayq.data import Dataset
from relayq.errors import Error
from relayq.ir import IRModule, require_module
from relayq.ir.language import language_of, takes_only_text
from relayq.language.passages import written_by
from relayq.passes.base import Pass, Sequential
from relayq.passes.bind import BindParams, BorrowParams
from relayq.passes.decoding import with_distribution, without_distribution
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.annotation import annotate
from relayq.passes.quantization.annotation.candidates import Candidates
from relayq.passes.quantization.attributes import ACCURACY, BOUNDS, OPTIONS, RECIPE
from relayq.passes.quantization.config import QConfig, current_qconfig, qconfig
from relayq.passes.quantization.imported import PREQUANTIZED
from relayq.passes.quantization.imported.four_bits import with_float_weights, with_packed_floats
from relayq.passes.quantization.layers import name_layers
from relayq.passes.quantization.pixels import foldable, taking_pixels, with_integer_prefixes
from relayq.passes.quantization.preparations import Preparation, with_preparations
from relayq.passes.quantization.profiling.naming import name_tensors
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.realization.partition import partition_conversions
from relayq.passes.quantization.realization.realize import Realize
from relayq.passes.simplification import FoldConstant, Simplify
from relayq.runtime.state import with_state
from relayq.tuning.diagnosis import check_data
from relayq.tuning.distribute import observe_on
from relayq.tuning.goals import Goal, MetricGoal
from relayq.tuning.observe import adopted, observe, tensors_to_profile
from relayq.tuning.recordings import with_carried_state, with_excerpt
from relayq.tuning.tuner import tune, without_data

# Only `quantize` reads these, so a module does not record them.
_NOT_FOR_PASSES = ("min_sqnr_db", "metric", "max_drop", "do_simulation")


class Annotate:
    """Mark each place where a value is rounded. Tensors that were built by hand get names."""

    def __init__(self, **options: Any) -> None:
        self.config = current_qconfig().updated(**options)

    def __call__(self, mod: IRModule) -> IRModule:
        mod = with_float_weights(name_layers(annotate.require_float(mod)))
        named = name_tensors(mod)
        # The names count operators, so `compare` finds the same ones only in a simplified graph.
        mod = named if named.main is mod.main or Simplify()(mod).main is mod.main else mod
        recipe = Candidates(mod.main, self.config).first_recipe()
        return _with_options(annotate.Annotate(recipe)(mod), self.config)

    def __repr__(self) -> str:
        return "Annotate()"


class Calibrate:
    """Give an annotated module its scales, from a dataset or from a profile.

    The data may argue for other formats, within what `Annotate` was told.
    """

    def __init__(
        self, dataset: Any = None, *, profile: Profile | None = None, **options: Any
    ) -> None:
        self.config = current_qconfig().updated(**options)
        self._data = _Data(dataset, profile)
        if self.config.has_budget:
            raise Error("a budget runs the passes several times: give it to relayq.quantize")
        self._data.require_for(self.config)

    def __call__(self, mod: IRModule) -> IRModule:
        if RECIPE not in require_module(mod).attrs:
            raise Error("Calibrate needs an annotated module: run Annotate first")
        told = mod.attrs.get(OPTIONS, ())
        config = QConfig().updated(**{**dict(told), **self.config.departures})
        attrs = {
            key: value for key, value in mod.attrs.items() if key not in (RECIPE, ACCURACY, BOUNDS)
        }
        return self._data.calibrated(
            IRModule({"main": fake_quant.strip(mod.main)[0]}, attrs), config
        )

    def __repr__(self) -> str:
        return "Calibrate()"


class _Data:
    """A dataset, a profile, or neither."""

    def __init__(self, dataset: Any, profile: Profile | None) -> None:
        if isinstance(dataset, Profile) and profile is None:
            dataset, profile = None, dataset
        if profile is not None and not isinstance(profile, Profile):
            raise Error(
                "profile must come from relayq.profile or relayq.load_profile, "
                f"but is a {type(profile).__name__}"
            )
        if profile is not None and dataset is not None:
            raise Error("pass a dataset or a profile, not both; `Profile.merge` joins two profiles")
        self._dataset, self._profile = dataset, profile

    def require_for(self, config: QConfig) -> None:
        if self._dataset is not None or (self._profile and self._profile.samples):
            return
        if config.has_budget:
            raise Error("a budget needs data: pass a dataset, or a profile that has its samples")
        if self._profile is None and config.calibrate_mode not in ("auto", "global_scale"):
            mode = config.calibrate_mode
            raise Error(f"calibrate_mode={mode!r} needs data: pass a dataset or a profile")

    def remembered_by(self, mod: IRModule) -> IRModule:
        found = self._profile.pictures if self._profile else _preparations(self._dataset)
        return with_preparations(mod, found)

    def calibrated(self, mod: IRModule, config: QConfig, metric: Goal | None = None) -> IRModule:
        if (language := language_of(mod)) is None:
            mod = self.remembered_by(mod)
            if not config.fold_preprocessing:
                return self._tuned(mod, config, metric)
            foldable(mod)  # so that it fails before the search
            return taking_pixels(self._tuned(mod, config, metric))
        has_none = self._dataset is None and self._profile is None
        data = self
        if has_none and takes_only_text(mod) and config.calibrate_mode != "global_scale":
            data = _Data(written_by(mod, language), None)
        return data._tuned(_with_compared_output(mod), config, metric).map_main(
            without_distribution
        )

    def _tuned(self, mod: IRModule, config: QConfig, metric: Goal | None) -> IRModule:
        self.require_for(config)
        mod = _with_options(mod, config)
        function, mode = mod.main, config.calibrate_mode
        if self._profile is not None:
            found = adopted(self._profile, function)
        elif self._dataset is not None:
            tensors = tensors_to_profile(function, config)
            dataset = with_carried_state(self._dataset, mod)
            found = observe(function, tensors, dataset, ranges_only=mode in ("max", "global_scale"))
            found = with_excerpt(found, dataset)
        else:
            return with_packed_floats(without_data(mod, config))
        if mode != "global_scale":
            check_data(list((self._profile or found).samples.values()))
        return with_packed_floats(tune(mod, found, config, metric))


def quantize(
    mod: IRModule,
    params: Mapping[str, Any] | None = None,
    dataset: Any = None,
    *,
    profile: Profile | None = None,
    state: Mapping[str, str] | None = None,
    **options: Any,
) -> IRModule:
    """An integer module with the weights bound, and the same inputs and outputs.

    A module that was imported quantized keeps its scales, and takes no budget. Under a budget, the
    result has passed its trial; if no trial passes, the `Error` gives the best figure reached.

    Args:
        dataset: Any iterable of batches, read once and in bounded memory. A batch is a dict by
            input name, whose other keys are dropped; a tuple in input order; one array; or
            `(batch, labels)`. A dataset that is one array is a stack of batches or, with the
            input's own rank, one batch. Its order does not change the scales. NaN, infinity and
            masks such as `finfo.min` set no range. With none, scales are found at run time.
        profile: Stands in for the dataset.
        state: As for `build`. The batches are then consecutive chunks without the state's inputs,
            `None` parts two recordings, and the result remembers the pairs.
        **options: Those of `qconfig`.

    Warns:
        AccuracyWarning: An output is under 15 dB, or never has the float model's size and so was
            not checked; a few samples are far larger than the others; the data does not vary; or
            there is none, and the options rule out scales found at run time.
        PerformanceWarning: For accuracy's sake, less than 90% of the multiply-adds are integer.
    """
    with qconfig(**options) as config:
        data, realize = _Data(dataset, profile), Sequential([Realize(), FoldConstant()])
    if PREQUANTIZED in require_module(mod).attrs:  # a model that came with its scales keeps them
        if config.has_budget:
            raise Error("a budget needs the float model, but this one was imported quantized")
        result = data.remembered_by(with_state(BindParams(params)(mod), state))
        if config.fold_preprocessing:
            result = FoldConstant()(taking_pixels(result).map_main(with_integer_prefixes))
    else:
        if not takes_only_text(mod):
            data.require_for(config)
        weights = _borrowing(params)
        mod = with_state(_simplified(mod, weights), state)
        result = data.calibrated(mod, config, _metric_goal(mod, config, realize))
        result = weights.detached(result if config.do_simulation else realize(result))
    if config.partition_conversions == "disabled" or config.do_simulation:
        return result
    return partition_conversions(result, config.partition_conversions == "fully_integral")


def accuracy(qmod: IRModule) -> dict[str, float]:
    """Each output's estimated SQNR in dB, from calibration samples that no fit saw.

    A `.rq` file keeps it. It is empty if there were fewer than two different samples.
    """
    main = require_module(qmod).main
    return {name: db for name, db in qmod.attrs.get(ACCURACY, ()) if name in main.output_names}


def profile(
    mod: IRModule,
    params: Mapping[str, Any] | None,
    dataset: Any,
    *,
    executor: Executor | None = None,
    state: Mapping[str, str] | None = None,
) -> Profile:
    """What calibration keeps of a dataset, for `quantize(..., profile=...)` with any options.

    It serves its model at any batch size, and is refused for another graph or other weights.
    With an `executor`, the dataset is read here and its batches run on the executor's workers,
    one thread each. Each is sent the model once, and needs relayq installed.
    """
    mod = _with_compared_output(with_state(simplified(mod, params), state))
    function, batches = mod.main, with_carried_state(dataset, mod)
    if executor is None:
        found = observe(function, tensors_to_profile(function), batches)
    else:
        found = observe_on(executor, function, batches)
    return dataclasses.replace(with_excerpt(found, batches), pictures=_preparations(dataset))


def simplified(mod: IRModule, params: Mapping[str, Any] | None) -> IRModule:
    """The float module that quantization starts from. It shares memory with `params`."""
    return _simplified(mod, _borrowing(params))


def _preparations(dataset: Any) -> list[Preparation]:
    return dataset.preparations if isinstance(dataset, Dataset) else []


def _with_compared_output(mod: IRModule) -> IRModule:
    """A language model is validated on its distribution over tokens, not its logits or cache."""
    return mod.map_main(with_distribution) if language_of(mod) else mod


def _with_options(mod: IRModule, config: QConfig) -> IRModule:
    told = {key: value for key, value in config.departures.items() if key not in _NOT_FOR_PASSES}
    return mod.with_attrs(**{OPTIONS: tuple(told.items())})


def _metric_goal(mod: IRModule, config: QConfig, realize: Pass) -> Goal | None:
    """It scores the float model at once, so that a faulty metric fails soon."""
    metric, max_drop = config.metric, config.max_drop
    if not config.has_budget or metric is None or max_drop is None:
        return None

    def score(trial: IRModule) -> object:
        plain = trial.map_main(without_distribution) if language_of(mod) else trial
        return metric(build(realize(plain)))

    return MetricGoal(score, max_drop, metric(build(mod)))


def _borrowing(params: Mapping[str, Any] | None) -> BorrowParams:
    if params is not None and not isinstance(params, Mapping):
        raise Error(
            f"params must map names to arrays, but is a {type(params).__name__}; "
            "if that is the calibration data, pass it as dataset=..."
        )
    return BorrowParams(params)


def _simplified(mod: IRModule, bind: Pass) -> IRModule:
    # Layers are named before simplification, so that their names do not depend on it.
    passes: list[Pass] = [annotate.require_float, bind, name_layers, Simplify()]
    return name_tensors(with_float_weights(Sequential(passes)(mod)))
