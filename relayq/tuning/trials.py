"""Building recipes for one model, and measuring them whole or layer by layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from relayq import ops
from relayq.ir import IRModule, Node
from relayq.ir.language import language_of
from relayq.ops.formats import Format
from relayq.passes.quantization.attributes import SIZES
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.imported.four_bits import given_blocks
from relayq.passes.quantization.layers import choice_name, is_layer, nested_nodes
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.realization.sharing import sharing_weights
from relayq.passes.quantization.recipe import Recipe
from relayq.tuning.building import Builder
from relayq.tuning.checking import Checker
from relayq.tuning.data_split import split_data
from relayq.tuning.goals import Goal, Verdict
from relayq.tuning.layerwise import LayerwiseSimulation, Site
from relayq.tuning.noise import Noise
from relayq.tuning.search import Trial
from relayq.tuning.sensitivity import Unit, sensitivities


class Trials:
    """`advance` is told each share of the work that is done."""

    def __init__(
        self, mod: IRModule, profile: Profile, config: QConfig, advance: Callable[[float], object]
    ) -> None:
        self.config, self.advance, self.sizes = config, advance, profile.sizes
        self.generates = language_of(mod) is not None
        self.split = split_data(profile, mod.main, config)
        self.checker = Checker(mod, self.split, config)
        mod = mod.with_attrs(**{SIZES: tuple(profile.sizes.items())})
        # Smoothing and equalizing replace it.
        self.builder = Builder(mod, self.split.profile, self.split.fitting, config)
        self.nodes: dict[str, list[Node]] = {}  # of each layer and table
        for node, _ in nested_nodes(mod.main):
            if is_layer(node) or node.op is ops.take:
                self.nodes.setdefault(choice_name(node), []).append(node)
        self.sharing = sharing_weights(mod.main)
        # A method would give these weights of their own, or change the scales of their file.
        self.fixed_weights = self.sharing | given_blocks(mod).keys()

    def checked(self, recipe: Recipe, builder: Builder | None = None) -> Trial:
        calibrated = (builder or self.builder).build(recipe)
        trial = Trial(recipe, calibrated, self.checker.noise(calibrated), Verdict(False, 0, ""))
        return trial if self.config.min_sqnr_db is None else self.with_unseen_clipping(trial)

    def with_unseen_clipping(self, trial: Trial) -> Trial:
        """With the clipping that a named mode's ranges spare the samples which set them."""
        if self.split.narrower is None:
            return trial
        builder = Builder(self.builder.mod, self.split.narrower, (), self.config)
        clipped = self.checker.noise(builder.build(trial.recipe))
        ratios = np.maximum(trial.noise.ratios, clipped.ratios)
        return trial._replace(noise=trial.noise._replace(ratios=ratios))

    def simulation(self, trial: Trial) -> LayerwiseSimulation:
        return LayerwiseSimulation(trial.calibrated.main, self.builder.profile, self.config)

    def units(
        self, simulation: LayerwiseSimulation, candidates: Mapping[Site, Sequence[Format]]
    ) -> list[Unit]:
        def advance(share: float) -> None:
            self.advance(0.4 * share)

        return sensitivities(
            simulation, candidates, self.checker, self.sizes, advance, self.generates
        )

    def own_noises(self, trial: Trial) -> list[tuple[float, list[str]]]:
        """What each layer, or each unit of several, adds to the outputs as it is now."""
        simulation = self.simulation(trial)
        names = (site for site in simulation.sites() if isinstance(site, str))
        units = self.units(simulation, {name: [trial.recipe.layers[name].input] for name in names})
        return [(Noise(unit.noises[0]).worst, [*map(str, unit.steps[0])]) for unit in units]


def with_verdict(trial: Trial, goal: Goal) -> Trial:
    return trial._replace(verdict=goal(trial.calibrated, trial.noise))
