"""From a profile to scales, with checks of the result that choose each layer's methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from relayq.ir import IRModule, Node
from relayq.passes.quantization import markers
from relayq.passes.quantization.annotation.annotate import Choices
from relayq.passes.quantization.annotation.selection import skipped_nodes
from relayq.passes.quantization.calibration.choosing import helpful
from relayq.passes.quantization.calibration.damage import Damage, is_good, suspects
from relayq.passes.quantization.calibration.diagnosis import (
    DAMAGED_DB,
    report_damage,
    report_unmeasured,
)
from relayq.passes.quantization.calibration.draft import Draft
from relayq.passes.quantization.calibration.judge import Judge
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.judged import judged_tensors
from relayq.passes.quantization.layers import bodies, nested_nodes, node_macs
from relayq.passes.quantization.methods.balancing import (
    best_balances,
    equalizable,
    rescaled_statistics,
    smoothable,
)
from relayq.passes.quantization.methods.error_feedback import ErrorFeedback
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.running import Compiler
from relayq.passes.quantization.traits import TAKE_ROWS

T = TypeVar("T")

_EQUALIZE_BELOW_DB = 34.0
_CLEAR_GAIN_DB = 1.0
_CLEAR_LOSS_DB = 1.0
_SEARCHES = 4


class _Checked(NamedTuple):
    draft: Draft  # calibrated
    damage: Damage


class Calibrator:
    """The calibration of one annotated module. It warns only when it is asked to."""

    def __init__(
        self, mod: IRModule, profile: Profile, config: QConfig, compiler: Compiler
    ) -> None:
        self._config, self._compiler, self._sizes = config, compiler, profile.sizes
        self.samples = list(profile.samples.values())
        draft = Draft.of(mod, profile, config)
        self._judge = Judge(draft, self.samples, compiler)
        self._feedback: ErrorFeedback | None = None
        self._harmed_by_feedback: set[Node] = set()
        self._best = self._search(draft)
        self.result = self._best.draft.mod

    def with_floats(self, names: Sequence[str]) -> IRModule:
        """The result with more layers in float. The others keep what was found for them."""
        draft = self._best.draft
        skipped = skipped_nodes(draft.function, QConfig(skip=tuple(names)))
        mod = draft.with_choices(Choices(skipped)).calibrated().mod
        if self._feedback is None:
            return mod
        roundings = self._feedback.roundings(mod.main, without=self._harmed_by_feedback)
        return mod.with_main(self._feedback.applied(mod.main, roundings))

    def warn_of_damage(self, calibrated: IRModule) -> None:
        """`calibrated` is the result, or came from `with_floats`."""
        main, function = calibrated.main, self._best.draft.function
        damage = self._best.damage if main is self.result.main else self._judge.damage(calibrated)
        if damage.unmeasured:
            report_unmeasured([judged_tensors(function)[index] for index in damage.unmeasured])
        if damage.sqnr_db < DAMAGED_DB:
            plain = markers.correspondence(main, function)
            guilty = [plain[node] for node in self._judge.trials(main).worst()]
            report_damage(judged_tensors(function)[damage.output], damage, guilty, self._config)

    def _search(self, draft: Draft) -> _Checked:
        config, is_auto = self._config, self._config.calibrate_mode == "auto"
        if config.adaptive and config.smooth:
            plan = draft.plan
            balances = best_balances(plan, smoothable(plan), self.samples, self._compiler)
            draft = draft.with_balances(balances, {})
        best = self._checked(draft.calibrated())
        if config.adaptive and config.equalize and best.damage.sqnr_db < _EQUALIZE_BELOW_DB:
            best = self._equalized(best)
        if is_auto and config.error_feedback:
            self._feedback = ErrorFeedback(best.draft.function, self.samples, self._compiler)
        # Float is the last resort: a layer is blamed only for what the methods leave of its error.
        return self._without_culprits(self._with_error_feedback(best)) if is_auto else best

    def _checked(self, draft: Draft) -> _Checked:
        return _Checked(draft, self._judge.damage(draft.mod))

    def _where_helpful(
        self,
        start: _Checked,
        candidates: Sequence[T],
        apply: Callable[[list[T]], Draft],
        least_gain_db: float,
    ) -> tuple[list[T], _Checked]:
        damages: dict[frozenset[T], Damage] = {}
        latest: tuple[list[T], Draft] = [], start.draft  # a draft may be large, so one is kept

        def sqnr_db(chosen: list[T]) -> float:
            nonlocal latest
            latest = chosen, apply(chosen)
            damage = damages[frozenset(chosen)] = self._judge.damage(latest[1].mod)
            return damage.sqnr_db

        checks = self._judge.affordable_checks
        kept = helpful(candidates, sqnr_db, start.damage.sqnr_db, least_gain_db, checks)
        if not kept:
            return kept, start
        draft = latest[1] if latest[0] == kept else apply(kept)
        return kept, _Checked(draft, damages[frozenset(kept)])

    def _equalized(self, start: _Checked) -> _Checked:
        """The outputs must gain by it, and only poor ones justify float steps in the kernels."""
        draft = start.draft
        groups = equalizable(draft.plan, draft.pinned, is_good(start.damage, draft.mod.main))
        balances = best_balances(draft.plan, groups, self.samples, self._compiler)
        rescaled = rescaled_statistics(draft.function, balances, self.samples, self._compiler)
        return self._where_helpful(
            start,
            list(balances),
            lambda kept: draft.with_balances({g: balances[g] for g in kept}, rescaled).calibrated(),
            _CLEAR_GAIN_DB,
        )[1]

    def _with_error_feedback(self, start: _Checked) -> _Checked:
        """Each layer is the better for it, so only a clear loss at the outputs overrules one."""
        draft, main, feedback = start.draft, start.draft.mod.main, self._feedback
        if feedback is None:
            return start
        found = feedback.roundings(main)
        kept, best = self._where_helpful(
            start,
            list(found),
            lambda kept: draft.with_main(feedback.applied(main, {x: found[x] for x in kept})),
            -_CLEAR_LOSS_DB,
        )
        self._harmed_by_feedback = found.keys() - kept
        return best

    def _without_culprits(self, best: _Checked) -> _Checked:
        for search in range(_SEARCHES):
            if is_good(best.damage, best.draft.mod.main):
                break
            last = search == _SEARCHES - 1 or self._judge.has_searched_enough
            if (remedies := self._remedies(best.draft, last)) == Choices():
                break
            mended = best.draft.with_choices(remedies).calibrated()
            best = self._with_error_feedback(self._checked(mended))
            if last:
                break
        return best

    def _remedies(self, draft: Draft, last_chance: bool) -> Choices:
        """Give what ruins the outputs run-time scales or, failing that, keep it in float."""
        calibrated, judged = draft.mod.main, judged_tensors(draft.function)
        trials = self._judge.trials(calibrated)
        plain = markers.correspondence(calibrated, draft.function)

        def may_try_rows(suspect: Node) -> bool:
            static = suspect.op in TAKE_ROWS and markers.grid_of(suspect.inputs[0]) is not None
            return static and self._config.allows_rows and not last_chance

        def macs(node: Node) -> int:
            return node_macs(node, self._sizes)

        spare = sum(map(macs, suspects(calibrated))) - sum(map(macs, calibrated.nodes)) / 2
        culprits = trials.culprits(lambda node: 0 if may_try_rows(node) else macs(node), spare)
        self._judge.charge(trials)
        remedies = Choices()
        for culprit, own in culprits.items():
            node = plain[culprit]
            if markers.grid_of(culprit):
                remedies.unrounded.add(node)
            elif may_try_rows(culprit):
                remedies.by_rows.add(node)
            else:
                inner = [x for body in bodies(node) for x, _ in nested_nodes(body)]
                subject = "its branch or loop" if inner else "this layer"
                reason = (
                    f"In int8 {subject} alone would bring {judged[own.output].label!r} "
                    f"down to {own.sqnr_db:.0f} dB on the calibration data."
                )
                remedies.skipped.update(dict.fromkeys(inner or [node], reason))
        return remedies
