"""Accuracy budgets: the search for the least float work that meets one."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from relayq.errors import Error, PerformanceWarning
from relayq.ir import Function, IRModule, Node
from relayq.passes.quantization import markers
from relayq.passes.quantization.attributes import REASONS, SIZES
from relayq.passes.quantization.calibration.calibrator import Calibrator
from relayq.passes.quantization.calibration.damage import (
    Damage,
    Trials,
    measure,
    noise_at,
    suspects,
)
from relayq.passes.quantization.calibration.diagnosis import warn
from relayq.passes.quantization.judged import with_judged_outputs
from relayq.passes.quantization.layers import bodies, find_layers, nested_nodes, node_macs
from relayq.passes.quantization.profiling.profile import Sample
from relayq.passes.quantization.running import Compiler
from relayq.passes.simplification import FoldConstant

# Data that calibration has not seen comes out a little worse than the samples do.
MARGIN_DB = 1.0
# float32 has 24 bits, so two results that happen to be equal prove no more than this.
_FLOAT32_DB = 144.0
# Layers are measured alone up to this number, and in runs of neighbours beyond it.
_MOST_UNITS = 128
# The multiply-adds to spend on measuring one of them, on two samples at least.
_UNIT_WORK = 2e9
_MOST_RANKING_SAMPLES = 16
# This many trials go where the measured noises point. The rest halve the interval.
_AIMED_TRIALS = 4


class Verdict(NamedTuple):
    is_met: bool
    score: float  # higher is better
    text: str  # the score, for a user
    excess: float | None = None  # the noise as a multiple of what is allowed, where that is known


class Budget(Protocol):
    """Judges a calibrated module. `goal` words the budget for a user."""

    goal: str

    def __call__(self, calibrated: IRModule) -> Verdict: ...


class SqnrBudget:
    """Every output of the integer model reaches an SQNR on the samples."""

    def __init__(
        self,
        min_sqnr_db: float,
        samples: Sequence[Sample],
        realize: Callable[[IRModule], IRModule],
        compiler: Compiler,
    ) -> None:
        self.goal = f"min_sqnr_db={min_sqnr_db:g}"
        self._wanted_db = min_sqnr_db + MARGIN_DB
        self._samples, self._realize, self._compiler = samples, realize, compiler

    def __call__(self, calibrated: IRModule) -> Verdict:
        judged = _measurable(calibrated.main)
        damage = measure(
            self._compiler(self._realize(calibrated.with_main(judged)).main), self._samples
        )
        reached = min(damage.sqnr_db, _FLOAT32_DB)
        text = f"{reached:.1f} dB at {judged.outputs[damage.output].label!r}"
        excess = noise_at(max(reached - self._wanted_db, -300))
        return Verdict(reached >= self._wanted_db, reached, text, excess)


class MetricBudget:
    """A user's score falls by at most `max_drop` from that of the float module."""

    def __init__(
        self,
        score: Callable[[IRModule], object],
        max_drop: float,
        float_mod: IRModule,
        realize: Callable[[IRModule], IRModule],
    ) -> None:
        self._score, self._realize = score, realize
        baseline = _number(score(float_mod))
        if not math.isfinite(baseline):
            raise Error(f"metric gives {baseline} for the float model; it must be a finite number")
        self.goal = f"max_drop={max_drop:g} from the float model's score of {baseline:.6g}"
        # 0.95 - 0.01 is not 0.94 in floating point, but a score of 0.94 keeps that budget.
        self._least = baseline - max_drop * (1 + 1e-9)

    def __call__(self, calibrated: IRModule) -> Verdict:
        score = _number(self._score(self._realize(calibrated)))
        rank = -math.inf if math.isnan(score) else score
        return Verdict(score >= self._least, rank, f"a score of {score:.6g}")


def _number(score: object) -> float:
    if getattr(score, "ndim", None) == 0 and hasattr(score, "item"):
        score = score.item()
    if not isinstance(score, numbers.Real):
        raise Error(f"metric must return one number, not {type(score).__name__}")
    return float(score)


class Unit(NamedTuple):
    """Layers that leave int8 together."""

    names: tuple[str, ...]
    cost: int  # multiply-adds
    noise: float  # what they alone add to the worst output, as a share of its signal


class Option(NamedTuple):
    """A choice of units to keep in float, with the noise that the others should leave."""

    cost: int
    noise: float
    chosen: int  # a bit for each unit


class _Trial(NamedTuple):
    calibrated: IRModule
    verdict: Verdict


def meet_budget(budget: Budget, calibrator: Calibrator, compiler: Compiler) -> IRModule:
    """A calibrated module that meets the budget."""

    def attempt(reasons: Mapping[str, str]) -> _Trial:
        mod = calibrator.with_floats(list(reasons))
        found = ((name, reasons.get(name, reason)) for name, reason in mod.attrs[REASONS])
        mod = mod.with_attrs(**{REASONS: tuple(found)})
        return _Trial(mod, budget(mod))

    trial = _Trial(calibrator.result, budget(calibrator.result))
    if not trial.verdict.is_met:
        units = _measured_units(trial.calibrated, calibrator.samples, compiler)
        trial = _search(budget, attempt, trial, units)
    calibrator.warn_of_damage(trial.calibrated)
    return trial.calibrated


def _search(
    budget: Budget,
    attempt: Callable[[Mapping[str, str]], _Trial],
    first: _Trial,
    units: Sequence[Unit],
) -> _Trial:
    """Narrow down on the cheapest option that a trial shows to meet the budget."""
    options = frontier(units)
    failed, passed, found = 0, len(options), None
    best = verdict = first.verdict
    index = trials = 0
    while passed - failed > 1:
        if verdict.excess and trials < _AIMED_TRIALS:
            allowed = options[index].noise / verdict.excess
            hopeful = (i for i in range(failed + 1, passed) if options[i].noise <= allowed)
            index = next(hopeful, passed - 1)
        else:
            index = (failed + passed) // 2
        chosen = [unit for bit, unit in enumerate(units) if options[index].chosen >> bit & 1]
        reasons = {name: _reason(unit, budget) for unit in chosen for name in unit.names}
        trial = attempt(reasons)
        verdict, trials = trial.verdict, trials + 1
        best = max(best, verdict, key=lambda one: one.score)
        if verdict.is_met:
            passed, found = index, trial
        else:
            failed = index
    if found is None:
        raise Error(
            f"{budget.goal} cannot be met, even with every layer in float: the best reached is "
            f"{best.text}, and with no layer moved it is {first.verdict.text}; ask for less"
        )
    if passed == len(options) - 1:
        warn(
            f"{budget.goal} leaves no layer in int8; with no layer moved the model reaches "
            f"{first.verdict.text}",
            PerformanceWarning,
        )
    return found


def _reason(unit: Unit, budget: Budget) -> str:
    subject = "it" if len(unit.names) == 1 else f"its group of {len(unit.names)} layers"
    return (
        f"It is float to meet {budget.goal}: in int8 {subject} alone leaves the worst output at "
        f"{min(Damage(unit.noise).sqnr_db, _FLOAT32_DB):.0f} dB."
    )


def frontier(units: Sequence[Unit]) -> list[Option]:
    """The options worth a trial, from no unit to all: each dearer and quieter than the last.

    Noises add up, so this is a knapsack problem for every cost at once.
    """
    options = [Option(0, 0.0, 0)]
    for bit, unit in enumerate(units):
        kept = [x._replace(noise=x.noise + unit.noise) for x in options]
        moved = [Option(x.cost + unit.cost, x.noise, x.chosen | 1 << bit) for x in options]
        options = _thinned(sorted(kept + moved), least_gain_db=0.01)
    everything = Option(sum(unit.cost for unit in units), 0.0, (1 << len(units)) - 1)
    options = _thinned(options, least_gain_db=0.2)
    return options if options[-1].chosen == everything.chosen else [*options, everything]


def _thinned(options: Sequence[Option], least_gain_db: float) -> list[Option]:
    kept, factor = [options[0]], noise_at(least_gain_db)
    for option in options[1:]:
        if option.noise < kept[-1].noise * factor:
            kept.append(option)
    return kept


def _measured_units(
    calibrated: IRModule, samples: Sequence[Sample], compiler: Compiler
) -> list[Unit]:
    """Run the simulation with one layer rounded at a time."""
    function, sizes = _measurable(calibrated.main), dict(calibrated.attrs[SIZES])
    members: dict[tuple[str, ...], list[Node]] = {}
    for node in filter(markers.reads_weights, suspects(function)):
        members.setdefault(_names(node), []).append(node)
    if not members:
        return []
    work = sum(node_macs(node, sizes) for node, _ in nested_nodes(function))
    count = min(max(int(_UNIT_WORK / max(work, 1)), 2), _MOST_RANKING_SAMPLES)
    trials = Trials(function, lambda f: compiler(FoldConstant().run(f)), samples[:count])
    keys, step = list(members), math.ceil(len(members) / _MOST_UNITS)
    units = []
    for group in (keys[start : start + step] for start in range(0, len(keys), step)):
        nodes = [node for key in group for node in members[key]]
        inner = [x for node in nodes for body in bodies(node) for x, _ in nested_nodes(body)]
        cost = max(sum(node_macs(node, sizes) for node in (*nodes, *inner)), 1)
        noise = min(trials.damage(set(nodes)).noise, 1e30)
        units.append(Unit(tuple(name for key in group for name in key), cost, noise))
    return units


def _names(node: Node) -> tuple[str, ...]:
    """What `skip` calls a reader of rounded weights, or the layers of its branches or its loop."""
    inner = tuple(layer.name for body in bodies(node) for layer in find_layers(body))
    return inner or (node.origin.layer if node.origin else node.label,)


def _measurable(function: Function) -> Function:
    judged = with_judged_outputs(function)
    if not judged.outputs:
        raise Error("a budget needs a float output to measure, and this model has none")
    return judged
