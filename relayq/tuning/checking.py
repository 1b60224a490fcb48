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
from relayq.tuning.constants import CHECK_WORK, FEWEST_CHECKS, MOST_CHECKS, SEARCH_WORK
from relayq.tuning.drift import Replay
from relayq.tuning.evidence import Evidence
from relayq.tuning.judged import behind_outputs, judged_labels, judged_tensors, marked_counterparts
from relayq.tuning.noise import Noise, Signal, decibels, measure, pooled
from relayq.tuning.running import Runner, compiled

# A named mode changes nothing on a check's account, so a rougher one will do.
_NAMED_MODE_SHARE = 1 / 6


class Checker:
    """Runs as many samples as a model's size allows, the held-out ones first."""

    def __init__(self, mod: IRModule, evidence: Evidence, config: QConfig) -> None:
        function = mod.main
        self._config, self._function = config, function
        self.judged = judged_tensors(function)
        self.labels = judged_labels(function, self.judged)
        every = evidence.samples
        self.signals = [
            Signal(tensor, (sample.results[index] for sample in every))
            for index, tensor in enumerate(self.judged if every else ())
        ]
        nodes = (node for node, _ in nested_nodes(function))
        each = costs.run_cost(nodes, STATIC_UINT8, evidence.profile.sizes)
        is_rough = config.calibrate_mode != "auto" and not config.has_budget
        runs = max(int(CHECK_WORK * _NAMED_MODE_SHARE**is_rough / each), 2)
        self.samples = every[:runs]
        self._replay = Replay(mod, self.judged, evidence.profile.excerpt[:runs])
        self.held_out = min(len(evidence.held_out), len(self.samples))
        one_check = each * (len(self.samples) + len(self._replay.steps)) + costs.compile_cost(
            function
        )
        self.affordable = int(np.clip(SEARCH_WORK / one_check, FEWEST_CHECKS, MOST_CHECKS))

    def runner(self, calibrated: IRModule) -> Runner:
        """The integer graph, as far as the tensors that are judged, and then any state."""
        main = calibrated.main
        judged = Function(main.params, [*marked_counterparts(main), *self._replay.state_of(main)])
        realized = Realize(**vars(self._config))(calibrated.with_main(judged)).main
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
        for name, indices in behind_outputs(self._function, self.judged).items():
            if self.held_out and indices and not set(indices) & set(noise.unmeasured):
                found[name] = round(decibels(float(noise.ratios[indices].max())), 1)
        return found
