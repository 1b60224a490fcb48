"""The cheapest formats that meet a goal.

Small noises add up, so one figure for each layer and format predicts any recipe. That orders all
the upgrades by gain over cost, and checks of the whole model find how many of them are needed.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from relayq.ir import IRModule
from relayq.ops.formats import Format
from relayq.passes.quantization.recipe import Recipe
from relayq.tuning.constants import CHANCE_DB, RUINED_DB, SURPRISE_DB
from relayq.tuning.costs import Border
from relayq.tuning.goals import Goal, Verdict
from relayq.tuning.layerwise import Site, Step
from relayq.tuning.noise import Noise, ratio_at
from relayq.tuning.sensitivity import Unit

# A recipe that passes is taken once none can be cheaper by more than this share of its time.
_NEGLIGIBLE_TIME = 0.01
# This many checks go where the noises point. The rest halve the interval.
_AIMED_CHECKS = 5

Levels = tuple[int, ...]  # the step that each unit is at


class Trial(NamedTuple):
    recipe: Recipe
    calibrated: IRModule
    noise: Noise
    verdict: Verdict


class Search:
    """`attempt` builds and checks the recipe with some formats changed, and `cost` prices one."""

    def __init__(
        self,
        units: Sequence[Unit],
        cost: Callable[[Site, Format], float],
        attempt: Callable[[Step], Trial],
        goal: Goal,
        checks: int,
        borders: Sequence[Border] = (),
    ) -> None:
        self._units, self._attempt, self._goal, self._checks = units, attempt, goal, checks
        self._costs = [[sum(map(cost, s, s.values())) for s in unit.steps] for unit in units]
        places = {site: n for n, unit in enumerate(units) for site in unit.steps[0]}
        self._borders: list[list[tuple[str, int, str, float]]] = [[] for _ in units]
        for first, second, price in borders:
            if places.get(first) != places.get(second) and {first, second} <= places.keys():
                self._borders[places[first]].append((first, places[second], second, price))
                self._borders[places[second]].append((second, places[first], first, price))

    def run(self, start: Trial) -> Trial:
        """The cheapest trial that passed or, if none did, the best."""
        path = self._path()
        failed, passed = 0, len(path)
        best = short = start  # `short` is the trial at `failed`
        latest = (0, start)
        for count in range(len(path)):
            if passed - failed == 1 or (
                passed < len(path) and self._is_enough(path, failed, passed)
            ):
                break
            index = self._aim(path, *latest, failed, passed) if count < _AIMED_CHECKS else None
            index = (failed + passed + 1) // 2 if index is None else index
            index = min(index, passed - 1)
            latest = index, self._try(path[index])
            if latest[1].verdict.is_met:
                passed, best = latest
                if self._is_close(best):
                    break
            else:
                failed, short = latest
                if not best.verdict.is_met and short.verdict.score > best.verdict.score:
                    best = short
        if not best.verdict.is_met:
            return best
        if short.noise.worst * ratio_at(SURPRISE_DB) > self._predicted(path[failed]):
            return self._given_back(path[passed], best)
        return self._trimmed(path[passed], best)

    def _path(self) -> list[Levels]:
        """From here to the most precise recipe, by the upgrade that gains most for its time."""
        levels, units = [0] * len(self._units), self._units
        path, total = [tuple(levels)], sum(unit.noises[0] for unit in units)
        while options := [
            (n, level)
            for n, unit in enumerate(units)
            for level in range(levels[n] + 1, len(unit.steps))
        ]:
            # Each view of each output weighs as much as it is noisy, so the worst count most.
            weights = np.maximum(total, 0)
            gains = [
                np.vdot(weights, units[n].noises[levels[n]] - units[n].noises[to])
                for n, to in options
            ]
            now = [self._own_cost(n, level, levels) for n, level in enumerate(levels)]
            prices = [max(self._own_cost(n, to, levels) - now[n], 1) for n, to in options]
            # Where nothing is gained, the cheapest comes first.
            merits = [
                (max(gain, 0) / price, -price) for gain, price in zip(gains, prices, strict=True)
            ]
            n, level = options[merits.index(max(merits))]
            total = total - units[n].noises[levels[n]] + units[n].noises[level]
            levels[n] = level
            path.append(tuple(levels))
        return path

    def _aim(
        self, path: Sequence[Levels], index: int, trial: Trial, failed: int, passed: int
    ) -> int | None:
        """Where the goal should be met, if the prediction is off as it was at the last check."""
        predicted, allowed = self._predicted(path[index]), self._goal.allowed
        if allowed is None or not predicted:
            return None
        # Noise as large as the signal no longer grows with its causes.
        found = (
            trial.noise.worst
            if trial.noise.sqnr_db > RUINED_DB
            else max(trial.noise.worst, predicted)
        )
        wanted = predicted * allowed / max(found, 1e-30) * ratio_at(CHANCE_DB / 4)
        hopeful = (n for n in range(failed + 1, passed) if self._predicted(path[n]) <= wanted)
        return next(hopeful, None)

    def _is_close(self, trial: Trial) -> bool:
        allowed = self._goal.allowed
        return allowed is not None and trial.noise.worst > allowed * ratio_at(CHANCE_DB / 2)

    def _is_enough(self, path: Sequence[Levels], failed: int, passed: int) -> bool:
        cheapest, found = self._cost(path[failed + 1]), self._cost(path[passed])
        return self._checks <= 0 or found - cheapest <= _NEGLIGIBLE_TIME * found

    def _trimmed(self, levels: Levels, best: Trial) -> Trial:
        """The last upgrade may have gained so much that some before it are not needed."""
        allowed, predicted = self._goal.allowed, self._predicted(levels)
        if allowed is None or self._is_close(best):
            return best
        room = predicted + allowed * ratio_at(CHANCE_DB / 4) - best.noise.worst
        lower = levels
        for n in sorted(range(len(levels)), key=lambda n: -self._costs[n][levels[n]]):
            options = ((*lower[:n], level, *lower[n + 1 :]) for level in range(lower[n]))
            lower = min(
                [lower, *(x for x in options if self._predicted(x) <= room)], key=self._cost
            )
        if self._cost(lower) > (1 - _NEGLIGIBLE_TIME) * self._cost(levels) or not any(lower):
            return best
        return trial if (trial := self._try(lower)).verdict.is_met else best

    def _given_back(self, levels: Levels, best: Trial) -> Trial:
        """The noises did not add up, so the path may have passed upgrades that nothing needs.

        Those are undone in groups, and a group that fails is tried in halves.
        """
        raised = [n for n, level in enumerate(levels) if level]
        groups = collections.deque([raised[: len(raised) // 2], raised[len(raised) // 2 :]])
        while groups and self._checks > 0 and len(raised) > 1:
            group = groups.popleft()
            lower = tuple(0 if n in group else level for n, level in enumerate(levels))
            if any(lower) and (trial := self._try(lower)).verdict.is_met:
                levels, best = lower, trial
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return best

    def _try(self, levels: Levels) -> Trial:
        self._checks -= 1
        steps = (unit.steps[level] for unit, level in zip(self._units, levels, strict=True))
        return self._attempt({name: each for step in steps for name, each in step.items()})

    def _predicted(self, levels: Levels) -> float:
        pairs = zip(self._units, levels, strict=True)
        return float(np.max(sum(unit.noises[level] for unit, level in pairs), initial=0))

    def _cost(self, levels: Levels) -> float:
        """Each border is met from both of its sides."""
        return sum(
            self._costs[n][level] + self._conversions(n, level, levels) / 2
            for n, level in enumerate(levels)
        )

    def _own_cost(self, n: int, level: int, levels: Sequence[int]) -> float:
        return self._costs[n][level] + self._conversions(n, level, levels)

    def _conversions(self, n: int, level: int, levels: Sequence[int]) -> float:
        """Between a unit at some level and its neighbours."""
        own = self._units[n].steps[level]
        return sum(
            price
            for name, m, other, price in self._borders[n]
            if own[name].is_integer != self._units[m].steps[levels[m]][other].is_integer
        )
