"""One run of `python -m benchmarks`, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.machine import Machine
from benchmarks.measure import ROUNDS, Result
from benchmarks.workloads import TOKENS


@dataclass(frozen=True)
class Settings:
    batch: int = 1
    tokens: int = TOKENS
    target: str | None = None
    rounds: int = ROUNDS
    samples: int | None = None
    no_float: bool = False
    reuse: bool = False
    random: bool = False  # weights or inputs

    def departures(self) -> list[str]:
        """What makes these speed-ups another measurement than the default one."""
        phrases = {
            f"batch {self.batch}": self.batch != 1,
            f"{self.tokens} tokens": self.tokens != TOKENS,
            f"held to {self.target}": self.target,
            "no float peers": self.no_float,
            "random data": self.random,
        }
        return [phrase for phrase, holds in phrases.items() if holds]


@dataclass(frozen=True)
class Run:
    processor: str  # the name that the manual gives it
    machine: Machine
    settings: Settings
    models: dict[str, dict[str, Result]] = field(default_factory=dict)  # then by runtime


def save(run: Run, path: Path) -> None:
    # JSON has no infinity, which is the SQNR of equal outputs, so that becomes a string.
    plain = json.loads(json.dumps(asdict(run)), parse_constant=str)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")  # an interrupt must not cut the file short
    draft.write_text(json.dumps(plain, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> Run:
    run = json.loads(path.read_text(encoding="utf-8"))
    models = {
        model: {runtime: _result(**fields) for runtime, fields in results.items()}
        for model, results in run["models"].items()
    }
    return Run(run["processor"], Machine(**run["machine"]), Settings(**run["settings"]), models)


def _result(rounds_ms: dict[str, list[float]], sqnr_db: float | str | None, **rest: Any) -> Result:
    by_threads = {int(threads): times for threads, times in rounds_ms.items()}
    return Result(by_threads, None if sqnr_db is None else float(sqnr_db), **rest)
