"""From a recipe to a calibrated module, with the fits that the recipes of one search share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from relayq.ir import IRModule, Node
from relayq.ops.simulation import bias_correction
from relayq.passes.quantization.annotation.annotate import Annotate
from relayq.passes.quantization.calibration.calibrate import Calibrate
from relayq.passes.quantization.calibration.weights import settle_weights
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import choice_name
from relayq.passes.quantization.methods.balancing import Balance, Group, balanced
from relayq.passes.quantization.methods.bias_correction import with_bias_corrections
from relayq.passes.quantization.profiling.profile import Profile, Sample, tensor_keys
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.recipe import BIAS_CORRECTION, ERROR_FEEDBACK, Recipe, with_choices
from relayq.passes.quantization.traits import has_rows, is_float32
from relayq.tuning.methods.error_feedback import ErrorFeedback
from relayq.tuning.observe import Observer


class Builder:
    """For one float module. Smoothing or equalizing it makes another, with another builder."""

    def __init__(
        self, mod: IRModule, profile: Profile | None, samples: Sequence[Sample], config: QConfig
    ) -> None:
        self.mod, self.profile, self._samples, self._config = mod, profile, samples, config
        self._calibrate = Calibrate(profile, config)
        self._feedback = ErrorFeedback(mod.main, samples)

    def balanced(
        self, balances: Mapping[Group, Balance], rescaled: Mapping[Node, Statistics]
    ) -> Builder:
        """`rescaled` has what each tensor becomes under its gain."""
        if not balances or self.profile is None:
            return self
        mod, new, products = balanced(self.mod, balances)
        seen = {new[node]: values for node, values in self.profile.by_node(self.mod.main).items()}
        seen |= {product: rescaled[x] for x, product in products.items() if x in rescaled}
        tensors = {key: seen[x] for x, key in tensor_keys(mod.main).items() if x in seen}
        profile = dataclasses.replace(self.profile, tensors=tensors)
        return Builder(mod, profile, self._samples, self._config)

    def observe_inputs(self) -> None:
        """Smoothing makes inputs that no profile has, whose range only int16 needs."""
        function = self.mod.main
        seen = self.profile.by_node(function) if self.profile else {}
        inputs = (node.inputs[0] for node in function.nodes if has_rows(node))
        if self.profile is None or not (
            lacking := [x for x in inputs if x not in seen and is_float32(x) and not x.is_const]
        ):
            return
        observer = Observer(function, lacking, ranges_only=True)
        found = observer.gather(list(sample.inputs) for sample in self._samples)
        tensors = {**found.tensors, **self.profile.tensors}
        self.profile = dataclasses.replace(self.profile, tensors=tensors)
        self._calibrate = Calibrate(self.profile, self._config)

    def build(self, recipe: Recipe) -> IRModule:
        """The module records the recipe, without the methods that found nothing to improve."""
        annotated = Annotate(recipe)(self.mod)
        while unfit := self._calibrate.unfit_for_codes(annotated) - recipe.unrounded:
            recipe = recipe.with_unrounded(unfit)
            annotated = Annotate(recipe)(self.mod)
        main = settle_weights(self._calibrate(annotated).main, self._config)
        if self.profile is not None and (wanted := recipe.using(BIAS_CORRECTION)):
            main = with_bias_corrections(main, self.profile, wanted)
            corrected = (node for node in main.nodes if node.op is bias_correction)
            recipe = recipe.with_method(BIAS_CORRECTION, map(choice_name, corrected))
        if wanted := recipe.using(ERROR_FEEDBACK):
            roundings = self._feedback.roundings(main, wanted)
            main = self._feedback.applied(main, roundings)
            recipe = recipe.with_method(ERROR_FEEDBACK, map(choice_name, roundings))
        return with_choices(annotated.with_main(main), recipe.layers)
