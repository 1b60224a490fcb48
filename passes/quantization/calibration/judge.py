"""Running a calibrated graph on as many of a profile's samples as its size allows."""

from __future__ import annotations

from relayq.ir import Function, IRModule
from relayq.ir.lazy import cached_property
from relayq.passes.quantization.calibration.damage import Damage, Trials, measure, suspects
from relayq.passes.quantization.calibration.draft import Draft
from relayq.passes.quantization.judged import with_judged_outputs
from relayq.passes.quantization.layers import count, node_macs
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.realization.realize import Realize
from relayq.passes.quantization.running import Compiler, Runner, input_sizes
from relayq.passes.quantization.traits import is_float32
from relayq.passes.simplification import FoldConstant

# The work, in multiply-adds, to spend on one check of the outputs. On a handful of samples, one
# odd one would decide which methods stay; but a handful shows whether a model is ruined.
_CHECK_WORK, _RUIN_CHECK_WORK = 2e11, 3e10
_CHOICE_WORK = 8e11  # on the checks that find the layers that a method helps
_FEWEST_CHECKS, _MOST_CHECKS = 3, 16
_TRIAL_WORK = 2e9  # on one trial of a search for the layers to blame
# One search may spend half of this. One that starts after half is spent is the last.
_SEARCH_WORK = 3e12
_WORK_PER_VALUE = 30  # what a tensor's element costs beside a multiply-add
_WORK_PER_NODE = 2e4  # and a kernel's start, however little it does
_WORK_TO_COMPILE_NODE = 1e8


class Judge:
    """Measures the drafts of one model, and keeps account of the work that this takes."""

    def __init__(self, draft: Draft, samples: list[Sample], compiler: Compiler) -> None:
        self._config, self._all_samples, self._compiler = draft.config, samples, compiler
        self._runs_of_trials = 0
        sizes = input_sizes(draft.function.params, samples[0].inputs) if samples else {}
        computed = [node for node in draft.function.nodes if node.inputs and is_float32(node)]
        work = sum(node_macs(node, sizes) for node in draft.function.nodes)
        work += _WORK_PER_VALUE * sum(count(node.tensor.size, sizes) for node in computed)
        self._work = max(work + _WORK_PER_NODE * len(computed), 1)  # of one sample
        self._compile_work = _WORK_TO_COMPILE_NODE * len(computed)

    def damage(self, calibrated: IRModule) -> Damage:
        """Measure the integer graph itself. Its kernels are those that the user's build needs."""
        judged = with_judged_outputs(calibrated.main)
        if not (judged.outputs and self._all_samples and suspects(calibrated.main)):
            return Damage(0.0)
        realized = Realize(**vars(self._config))(calibrated.with_main(judged)).main
        work = _CHECK_WORK if self._config.calibrate_mode == "auto" else _RUIN_CHECK_WORK
        return measure(self._compile(realized), self._samples(work))

    @property
    def affordable_checks(self) -> int:
        """How often `damage` may run in order to choose the layers for one method."""
        each = self._work * len(self._samples(_CHECK_WORK)) + self._compile_work
        return min(_FEWEST_CHECKS + int(_CHOICE_WORK / max(each, 1)), _MOST_CHECKS)

    def trials(self, calibrated: Function) -> Trials:
        affordable = int(_SEARCH_WORK / 2 / self._trial_work)
        samples = self._samples(_TRIAL_WORK)
        return Trials(with_judged_outputs(calibrated), self._compile, samples, affordable)

    def charge(self, trials: Trials) -> None:
        self._runs_of_trials += trials.runs

    @property
    def has_searched_enough(self) -> bool:
        return self._runs_of_trials * self._trial_work > _SEARCH_WORK / 2

    @cached_property
    def _trial_work(self) -> float:
        """A trial runs each layer in both of its forms."""
        return 2 * self._work * len(self._samples(_TRIAL_WORK))

    def _samples(self, budget: float) -> list[Sample]:
        """As many as the budget buys. One sample may be a fluke, so two unless that is dear."""
        fewest = 1 if self._work > _CHECK_WORK / 4 > budget else 2
        return self._all_samples[: max(int(budget / self._work), fewest)]

    def _compile(self, function: Function) -> Runner:
        return self._compiler(FoldConstant().run(function))
