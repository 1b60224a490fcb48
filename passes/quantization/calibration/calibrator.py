"""From a profile to scales, with a check of the result that can take markers away again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from relayq import ops
from relayq.errors import Error
from relayq.ir import Array, Function, IRModule, Node, transform
from relayq.ops.simulation import bias_correction, chosen_rounding, simulated_dequantize
from relayq.passes.quantization import markers
from relayq.passes.quantization.annotation.annotate import Choices, Plan
from relayq.passes.quantization.attributes import REASONS
from relayq.passes.quantization.calibration.damage import Damage, Trials, is_good, measure, suspects
from relayq.passes.quantization.calibration.diagnosis import DAMAGED_DB, report_damage
from relayq.passes.quantization.calibration.modes import MODES
from relayq.passes.quantization.calibration.sharing import SharedRanges
from relayq.passes.quantization.calibration.weights import settle_weights
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import (
    bodies,
    channel_axis,
    count,
    find_layers,
    nested_nodes,
    node_macs,
)
from relayq.passes.quantization.methods.balancing import balance, equalizable, smoothable
from relayq.passes.quantization.methods.error_feedback import with_error_feedback
from relayq.passes.quantization.profiling.observe import judged_tensors
from relayq.passes.quantization.profiling.profile import Profile, Sample, tensor_keys
from relayq.passes.quantization.profiling.statistics import Statistics
from relayq.passes.quantization.realization.realize import Realize
from relayq.passes.quantization.running import Compiler, Runner, input_sizes, show
from relayq.passes.quantization.scales import Grid, Range, activation_grid, global_grid
from relayq.passes.quantization.traits import TAKE_ROWS, is_float32
from relayq.passes.simplification import FoldConstant

_EQUALIZE_BELOW_DB = 34.0
_CLEAR_GAIN_DB = 1.0
_CLEAR_LOSS_DB = 1.0
_SEARCHES = 4
# The work, in multiply-adds, to spend on one check of the outputs and on one trial of a search.
_CHECK_WORK = 2e11  # on a handful of samples, one odd one would decide which methods stay
_TRIAL_WORK = 2e9
# One search may spend half of this. One that starts after half is spent is the last.
_SEARCH_WORK = 3e12
_WORK_PER_VALUE = 30  # what a tensor's element costs beside a multiply-add
_WORK_PER_NODE = 2e4  # and a kernel's start, however little it does


def with_grids(function: Function, grid: Callable[[Node], Grid]) -> Function:
    def visit(node: Node, inputs: Sequence[Node]) -> Node:
        if markers.grid_of(node):
            return markers.mark_activation(inputs[0], grid(node))
        is_stale = node.op in (bias_correction, chosen_rounding)
        return inputs[0] if is_stale else node.with_inputs(inputs)

    return transform(function, visit)


class Calibration:
    """The calibration of one annotated module. Decisions are kept by node of its float graph."""

    def __init__(
        self, mod: IRModule, profile: Profile, config: QConfig, compiler: Compiler
    ) -> None:
        self._mod, self._profile, self._config, self._compiler = mod, profile, config, compiler
        self._function, self._plain = markers.strip(mod.main)
        keys = tensor_keys(self._function).items()
        self._statistics = {n: profile.tensors[key] for n, key in keys if key in profile.tensors}
        self._pinned = {node for node, statistics in self._statistics.items() if statistics.pinned}
        self._judged = judged_tensors(self._function)
        self._choices = Choices(self._already_float())
        self._all_samples = list(profile.samples.values())
        self._spent = 0.0  # on searches, in multiply-adds
        self._wish = functools.cache(self._range)

    def result(self) -> IRModule:
        config, is_auto = self._config, self._config.calibrate_mode == "auto"
        if config.adaptive and config.smooth:
            self._balance(smoothable)
        calibrated = self._calibrated()
        damage = self._check(calibrated)
        if config.adaptive and config.equalize and damage.sqnr_db < _EQUALIZE_BELOW_DB:
            calibrated, damage = self._try_equalizing(calibrated, damage)
        if is_auto:
            calibrated, damage = self._without_culprits(calibrated, damage)
        if is_auto and config.error_feedback:
            calibrated, damage = self._try_error_feedback(calibrated, damage)
        if damage.sqnr_db < DAMAGED_DB:
            plain = markers.correspondence(calibrated, self._function)
            guilty = [plain[node] for node in self._trials(calibrated).worst()]
            report_damage(self._judged[damage.output], damage, guilty, config)
        return self._mod.with_main(calibrated)

    def _try_equalizing(self, calibrated: Function, damage: Damage) -> tuple[Function, Damage]:
        """The outputs must gain by it, and only poor ones justify float steps in the kernels."""
        before, integer_only = dict(vars(self)), is_good(damage, calibrated)
        if self._balance(lambda plan: equalizable(plan, self._pinned, integer_only)):
            equalized = self._calibrated()
            after = self._check(equalized)
            if after.sqnr_db > damage.sqnr_db + _CLEAR_GAIN_DB:
                return equalized, after
        vars(self).update(before)
        return calibrated, damage

    def _without_culprits(self, calibrated: Function, damage: Damage) -> tuple[Function, Damage]:
        for search in range(_SEARCHES):
            last = search == _SEARCHES - 1 or self._spent > _SEARCH_WORK / 2
            if is_good(damage, calibrated) or not self._give_up_culprits(calibrated, last):
                break
            self._annotate_again()
            calibrated = self._calibrated()
            damage = self._check(calibrated)
            if last:
                break
        return calibrated, damage

    def _try_error_feedback(self, calibrated: Function, damage: Damage) -> tuple[Function, Damage]:
        """Each layer is the better for it, so only a clear loss at the outputs overrules them."""
        refined = with_error_feedback(calibrated, self._all_samples, self._compiler)
        after = damage if refined is calibrated else self._check(refined)
        is_loss = after.sqnr_db < damage.sqnr_db - _CLEAR_LOSS_DB
        return (calibrated, damage) if is_loss else (refined, after)

    def _already_float(self) -> dict[Node, str]:
        """What annotation left in float, so that annotating again does the same."""
        reasons = dict(self._mod.attrs.get(REASONS, ()))
        nodes = [node for node, _ in nested_nodes(self._mod.main)]
        fenced = (n for n in nodes if any(x.op is simulated_dequantize for x in n.inputs))
        skipped = {self._plain[node]: "It was skipped." for node in fenced}
        marked = {self._plain[node] for node in nodes if markers.reads_weights(node)}
        for layer in find_layers(self._function):
            if marked.isdisjoint(layer.nodes):
                skipped[layer.nodes[-1]] = reasons.get(layer.name, "It was not annotated.")
        return skipped

    def _balance(self, groups: Callable[[Plan], Sequence[Sequence[Node]]]) -> bool:
        """Smooth or equalize the float graph, and carry what is known of it over to the new one."""
        plan = Plan(self._function, self._config, self._choices)
        balanced = balance(plan, groups(plan), self._all_samples, self._compiler)
        function, new, inputs, _ = balanced
        if not inputs:
            return False
        self._mod = balanced.recorded_in(self._mod)
        self._function, self._judged = function, [new[node] for node in self._judged]
        self._pinned = {new[node] for node in self._pinned}
        self._statistics = {new[node]: known for node, known in self._statistics.items()}
        self._choices = Choices({new.get(n, n): why for n, why in self._choices.skipped.items()})
        self._annotate_again()
        rounded = {self._plain[node] for node in self._mod.main.nodes if markers.grid_of(node)}
        axes = {x: [channel_axis(function.readers[x][0])] for x in inputs if x in rounded}
        axes |= {x.inputs[0]: [] for x in axes if x.op is ops.max_pool}
        for values in show(function, list(axes), self._all_samples, self._compiler):
            for x, axis in axes.items():
                seen, earlier = Statistics.of(values[x][None], axis), self._statistics.get(x)
                self._statistics[x] = earlier.merge(seen) if earlier else seen
        return True

    def _annotate_again(self) -> None:
        plan = Plan(self._function, self._config, self._choices)
        self._mod = plan.annotated(self._mod)
        self._plain = markers.correspondence(self._mod.main, self._function)

    def _range(self, tensor: Node) -> Range:
        if tensor.is_const:
            return float(tensor.value.min(initial=0)), float(tensor.value.max(initial=0))
        statistics = self._statistics[tensor]
        return statistics.pinned or MODES[self._config.calibrate_mode](statistics, self._config)

    def _shared_ranges(self) -> SharedRanges:
        """Tensors that the profile lacks, or that hold unlike ranges, are not kept as codes."""
        while True:
            tensors = {self._plain[n] for n in self._mod.main.nodes if markers.grid_of(n)}
            unwanted = {x for x in tensors if x not in self._statistics and not x.is_const}
            if not unwanted:
                ranges = SharedRanges(
                    self._mod.main,
                    lambda marker: self._wish(self._plain[marker]),
                    lambda marker: self._plain[marker] in self._pinned,
                )
                unwanted = {self._plain[node] for node in ranges.too_coarse}
                unwanted -= self._choices.unrounded
                if not unwanted:
                    return ranges
            elif unwanted <= self._choices.unrounded:
                name = min(tensor.label for tensor in unwanted)
                raise Error(f"the profile has no range for {name!r}: pass the dataset instead")
            self._choices.unrounded |= unwanted
            self._annotate_again()

    def _calibrated(self) -> Function:
        config = self._config
        if config.calibrate_mode == "global_scale":
            scaled = with_grids(self._mod.main, lambda marker: global_grid(config))
        else:
            ranges = self._shared_ranges()
            scaled = with_grids(self._mod.main, lambda node: activation_grid(ranges[node], config))
        plain = markers.correspondence(scaled, self._function)

        def input_means(layer: Node) -> Array | None:
            # Rows with scales of their own may be far smaller than the mean, so they get none.
            wanted = config.calibrate_mode == "auto" and config.bias_correction
            if not (wanted and markers.grid_of(layer.inputs[0])):
                return None
            statistics = self._statistics.get(plain[layer].inputs[0])
            return statistics.channel_means(channel_axis(layer)) if statistics else None

        return settle_weights(scaled, config, input_means)

    def _with_judged_outputs(self, calibrated: Function) -> Function:
        return Function(calibrated.params, judged_tensors(calibrated))

    def _compile(self, function: Function) -> Runner:
        return self._compiler(FoldConstant().run(function))

    @functools.cached_property
    def _work(self) -> float:
        """What one sample costs, in multiply-adds."""
        sizes = input_sizes(self._function.params, self._all_samples[0].inputs)
        computed = [node for node in self._function.nodes if node.inputs and is_float32(node)]
        work = sum(node_macs(node, sizes) for node in self._function.nodes)
        work += _WORK_PER_VALUE * sum(count(node.tensor.size, sizes) for node in computed)
        return max(work + _WORK_PER_NODE * len(computed), 1)

    def _samples(self, budget: float) -> list[Sample]:
        """As many as the budget buys. One sample may be a fluke, so two unless that is dear."""
        fewest = 1 if self._work > _CHECK_WORK / 4 > budget else 2
        return self._all_samples[: max(int(budget / self._work), fewest)]

    def _trials(self, calibrated: Function) -> Trials:
        samples = self._samples(_TRIAL_WORK)
        affordable = int(_SEARCH_WORK / 2 / self._trial_work)
        return Trials(self._with_judged_outputs(calibrated), self._compile, samples, affordable)

    @property
    def _trial_work(self) -> float:
        """A trial runs each layer in both of its forms."""
        return 2 * self._work * len(self._samples(_TRIAL_WORK))

    def _check(self, calibrated: Function) -> Damage:
        """Measure the integer graph itself. Its kernels are those that the user's build needs."""
        if not (self._judged and self._profile.samples and suspects(calibrated)):
            return Damage(0.0)
        judged = self._mod.with_main(self._with_judged_outputs(calibrated))
        realized = Realize(**vars(self._config))(judged).main
        return measure(self._compile(realized), self._samples(_CHECK_WORK))

    def _give_up_culprits(self, calibrated: Function, last_chance: bool) -> bool:
        """Give what ruins the outputs run-time scales or, failing that, keep it in float."""
        trials = self._trials(calibrated)
        plain = markers.correspondence(calibrated, self._function)

        def may_try_rows(suspect: Node) -> bool:
            static = suspect.op in TAKE_ROWS and markers.grid_of(suspect.inputs[0]) is not None
            return static and self._config.allows_rows and not last_chance

        def macs(node: Node) -> int:
            return node_macs(node, self._profile.sizes)

        spare = sum(map(macs, suspects(calibrated))) - sum(map(macs, calibrated.nodes)) / 2
        culprits = trials.culprits(lambda node: 0 if may_try_rows(node) else macs(node), spare)
        self._spent += trials.runs * self._trial_work
        for culprit, own in culprits.items():
            node = plain[culprit]
            if markers.grid_of(culprit):
                self._choices.unrounded.add(node)
            elif may_try_rows(culprit):
                self._choices.by_rows.add(node)
            else:
                inner = [x for body in bodies(node) for x, _ in nested_nodes(body)]
                subject = "its branch or loop" if inner else "this layer"
                reason = (
                    f"In int8 {subject} alone would bring {self._judged[own.output].label!r} "
                    f"down to {own.sqnr_db:.0f} dB on the calibration data."
                )
                self._choices.skipped.update(dict.fromkeys(inner or [node], reason))
        return bool(culprits)
