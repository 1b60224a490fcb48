"""The methods of `calibrate_mode="auto"` that change weights, each as a pass of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relayq.errors import Error
from relayq.ir import Function, IRModule, require_module
from relayq.passes.quantization import fake_quant
from relayq.passes.quantization.annotation.annotate import Plan, require_float
from relayq.passes.quantization.annotation.candidates import Candidates
from relayq.passes.quantization.config import current_qconfig
from relayq.passes.quantization.layers import name_layers
from relayq.passes.quantization.methods.balancing import (
    Group,
    balanced,
    equalizable,
    smoothable,
)
from relayq.passes.quantization.methods.bias_correction import with_bias_corrections
from relayq.passes.quantization.profiling.profile import Profile, Sample
from relayq.tuning.methods.balancing import best_balances
from relayq.tuning.methods.error_feedback import ErrorFeedback
from relayq.tuning.observe import adopted, observe, rebatched


class _Measuring:
    """A pass that works from a bounded sample of a dataset, or from that of a `Profile`."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        if dataset is None:
            raise Error(f"{type(self).__name__} measures error: pass a dataset or a profile")
        self.dataset = dataset
        self.config = current_qconfig().updated(**options)

    def _samples(self, function: Function) -> list[Sample]:
        if isinstance(self.dataset, Profile):
            profile = rebatched(self.dataset, function)
        else:
            profile = observe(function, [], self.dataset, ranges_only=True)
        return list(profile.samples.values())

    def _float_graph(self, calibrated: IRModule) -> Function:
        main, name = require_module(calibrated).main, type(self).__name__
        if not any(map(fake_quant.weights_of, main.nodes)):
            raise Error(f"{name} needs annotated weights: run it between Calibrate and Realize")
        return fake_quant.strip(main)[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Balancing(_Measuring):
    def __call__(self, mod: IRModule) -> IRModule:
        mod = name_layers(require_float(mod))
        plan = Plan(mod.main, Candidates(mod.main, self.config).first_recipe())
        balances = best_balances(plan, self._groups(plan), self._samples(mod.main))
        return balanced(mod, balances).mod

    def _groups(self, plan: Plan) -> Sequence[Group]:
        raise NotImplementedError


class Smooth(_Balancing):
    """In a float module, even out the inputs of dense layers that will get a scale for each row."""

    def _groups(self, plan: Plan) -> Sequence[Group]:
        return smoothable(plan)


class Equalize(_Balancing):
    """In a float module, even out the channels that pass between layers with static scales."""

    def _groups(self, plan: Plan) -> Sequence[Group]:
        return equalizable(plan)


class CorrectBias(_Measuring):
    """In a calibrated module, take off the mean error that each layer's rounded weights make."""

    def __call__(self, mod: IRModule) -> IRModule:
        function, profile = self._float_graph(mod), self.dataset
        if isinstance(profile, Profile):
            profile = adopted(profile, function)
        else:
            profile = observe(function, [], self.dataset)
        return mod.with_main(with_bias_corrections(mod.main, profile))


class RoundWeights(_Measuring):
    """In a calibrated module, round the weights with error feedback where that helps."""

    def __call__(self, mod: IRModule) -> IRModule:
        function = self._float_graph(mod)
        feedback = ErrorFeedback(function, self._samples(function))
        return mod.with_main(feedback.applied(mod.main, feedback.roundings(mod.main)))
