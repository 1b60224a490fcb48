"""Measure a model's latency, and show where the time goes.

examples:
  relayq bench resnet.rq --threads 1
  relayq bench bert.rq --shape input_ids=1,128 --shape attention_mask=1,128

Without --data, float inputs are random and all others are 1.
"""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np

import relayq
from relayq.cli import inputs, models, values
from relayq.cli.output import Result
from relayq.errors import Error
from relayq.host.limits import require_memory
from relayq.ir import Array, Function, Symbolic, dims, fixed
from relayq.passes.batching import find_batch
from relayq.report.text import printable
from relayq.runtime.state import State, pairs_of

_SECONDS, _FEWEST_RUNS, _MOST_PROFILE_RUNS = 2.0, 5, 20
_BURST = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runs",
        type=values.positive,
        metavar="N",
        help=f"how many calls to time (default: as many as take {_SECONDS:g} seconds)",
    )
    parser.add_argument(
        "--cache-length",
        type=values.positive,
        metavar="N",
        help="the length that a growing state starts from, every eight calls (default: 0)",
    )
    models.add_arguments(parser)
    models.add_build_arguments(parser)
    inputs.add_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    mod = models.load(args)
    dataset = inputs.load(args, mod, minibatch=1)
    state = State(mod.main, pairs_of(mod) if dataset is None or dataset.in_chunks else ())
    if args.cache_length and not any(pair.growing_axes for pair in state.pairs):
        raise Error("--cache-length is for a stream whose state grows; name that with --state")
    function = state.chunk if state.pairs else mod.main
    feed = next(iter(dataset)) if dataset else _made_up_feed(function, args.minibatch or 1)
    model = models.build(mod, args)
    first = _first_state(model, state, feed, args.cache_length)

    def start() -> relayq.Model | relayq.Stream:
        return model.stream(first) if state.pairs else model

    times = _milliseconds(start, feed, args.runs)
    timing = start().profile(feed, repeats=min(len(times), _MOST_PROFILE_RUNS))
    latency = dict(zip(("min", "median", "p90"), np.percentile(times, [0, 50, 90]), strict=True))
    shapes = {name: array.shape for name, array in feed.items()}
    figures = ", ".join(f"{name} {value:.3f} ms" for name, value in latency.items())
    described = printable(", ".join(f"{name} {shape}" for name, shape in shapes.items()))
    steps = [{**step._asdict(), "gops": step.gops} for step in timing.steps]
    return Result(
        f"{timing}\n\n{described} on {args.target}, {len(times):,} runs\nlatency: {figures}",
        {"shapes": shapes, "runs": len(times), "latency_ms": latency, "steps": steps},
    )


def _first_state(
    model: relayq.Model, state: State, feed: dict[str, Array], length: int | None
) -> dict[str, Array]:
    if length is None:
        return {}
    stream = model.stream()
    stream.run(feed)
    first = stream.state
    for pair in state.pairs:
        value = first[pair.input]
        shape = [length if n in pair.growing_axes else size for n, size in enumerate(value.shape)]
        require_memory(3 * value.itemsize * math.prod(shape), f"the state {pair.input!r}")
        first[pair.input] = np.resize(value, shape)
    return first


def _milliseconds(
    start: Callable[[], relayq.Model | relayq.Stream], feed: dict[str, Array], runs: int | None
) -> list[float]:
    """A stream starts again every few calls, so that its cache stays about as long."""
    times: list[float] = []
    deadline = math.inf
    while len(times) < (runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
        if len(times) % _BURST == 0:
            caller = start()
            caller.run(feed)  # a first call finds its memory
            deadline = min(deadline, time.perf_counter() + (0 if runs else _SECONDS))
        before = time.perf_counter()
        caller.run(feed)
        times.append(1e3 * (time.perf_counter() - before))
    return times


def _made_up_feed(function: Function, batch: int) -> dict[str, Array]:
    leading = (dim for param in function.params for dim in param.shape[:1])
    sizes = {dim.name: batch for dim in leading if isinstance(dim, Symbolic) and dim.name}
    repeated = batch > 1 and find_batch(function)[:2] == (1, True)
    if batch > 1 and not (sizes or repeated):
        raise Error("the model fixes its batch size, so --minibatch cannot change it")
    random, feed = np.random.default_rng(0), {}
    for param in function.params:
        open_shape = [dims.substitute(dim, sizes) for dim in param.shape]
        if not all(isinstance(size, int) for size in open_shape):
            raise Error(
                f"the input {param.label!r} is {param.type}: give its sizes with "
                f"--shape {param.label}=..., or give --data"
            )
        shape = fixed([batch, *open_shape[1:]] if repeated else open_shape)
        require_memory(12 * math.prod(shape), f"the input {param.label!r} of shape {shape}")
        # 1 is a valid token, mask, length and divisor.
        made_up = random.random(shape) if "float" in param.dtype else np.ones(shape)
        feed[param.label] = np.asarray(made_up, param.dtype)
    return feed
