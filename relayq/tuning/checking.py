"""Measuring a whole integer model against the float results."""

from __future__ import annotations

import numpy as np

from relayq.ir import Function, IRModule
from relayq.ops.formats import STATIC_UINT8
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import nested_nodes
from relayq.passes.quantization.realization.realize import Realize
from relayq.passes.simplification import FoldConstant
from relayq.tuning import costs
from relayq.tuning.compared import (
    behind_outputs,
    compared_in_annotated,
    compared_labels,
    compared_tensors,
)
from relayq.tuning.constants import CHECK_WORK, FEWEST_CHECKS, MOST_CHECKS, SEARCH_WORK
from relayq.tuning.data_split import DataSplit
from relayq.tuning.drift import Replay
from relayq.tuning.noise import Noise, Signal, decibels, measure, pooled
from relayq.tuning.running import Runner, compiled

# A named mode changes nothing on a check's account, so a rougher one will do.
_NAMED_MODE_SHARE = 1 / 6


class Checker:
    """Runs as many samples as a model's size allows, the held-out ones first."""

    def __init__(self, mod: IRModule, split: DataSplit, config: QConfig) -> None:
        function = mod.main
        self._config, self._function = config, function
        self.compared = compared_tensors(function)
        self.labels = compared_labels(function, self.compared)
        every = split.samples
        self.signals = [
            Signal(tensor, (sample.results[index] for sample in every))
            for index, tensor in enumerate(self.compared if every else ())
        ]
        nodes = (node for node, _ in nested_nodes(function))
        each = costs.run_cost(nodes, STATIC_UINT8, split.profile.sizes)
        is_rough = config.calibrate_mode != "auto" and not config.has_budget
        runs = max(int(CHECK_WORK * _NAMED_MODE_SHARE**is_rough / each), 2)
        self.samples = every[:runs]
        self._replay = Replay(mod, self.compared, split.profile.excerpt[:runs])
        self.held_out = min(len(split.held_out), len(self.samples))
        one_check = each * (len(self.samples) + len(self._replay.steps)) + costs.compile_cost(
            function
        )
        self.affordable = int(np.clip(SEARCH_WORK / one_check, FEWEST_CHECKS, MOST_CHECKS))

    def runner(self, calibrated: IRModule) -> Runner:
        """The integer graph, as far as the tensors that are compared, and then any state."""
        main = calibrated.main
        compared = Function(
            main.params, [*compared_in_annotated(main), *self._replay.state_of(main)]
        )
        realized = Realize(**vars(self._config))(calibrated.with_main(compared)).main
        return compiled(FoldConstant().run(realized))

    def noise(self, calibrated: IRModule) -> Noise:
        """Of the integer graph itself. Its kernels are those that the user's build needs."""
        if not self.signals:
            return pooled(0, [])
        run = self.runner(calibrated)
        count = len(self.signals)
        rows = [measure(self.signals, s.results, run(s.inputs)[:count]) for s in self.samples]
        # A fit flatters its own samples, but one of them that fails is a failure all the same.
        whole = pooled(count, rows, cautious=True)
        unseen = pooled(count, rows[: self.held_out], cautious=True)
        drifts = [measure(self.signals, *pair) for pair in self._replay.results(run)]
        carried = pooled(count, drifts, cautious=True)
        return whole._replace(ratios=np.max([whole.ratios, unseen.ratios, carried.ratios], 0))

    def estimates(self, noise: Noise) -> dict[str, float]:
        """In dB, for each output that could be measured on held-out samples."""
        found = {}
        for name, indices in behind_outputs(self._function, self.compared).items():
            if self.held_out and indices and not set(indices) & set(noise.unmeasured):
                found[name] = round(decibels(float(noise.ratios[indices].max())), 1)
        return found
