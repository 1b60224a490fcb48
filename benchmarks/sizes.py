"""Print what changing sizes cost relayq, ONNX Runtime and OpenVINO, as Markdown tables."""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

import relayq
from benchmarks import arguments, decoding, table, traffic, zoo
from benchmarks.contenders import (
    ONNXRUNTIME_FLOAT,
    OPENVINO_FLOAT,
    RELAYQ_FLOAT,
    RELAYQ_INT8,
    KeptContenders,
    Start,
    runner,
)
from benchmarks.machine import this_machine
from benchmarks.measure import PAUSE_SECONDS, Result, noting_failure, working
from benchmarks.traffic import Traffic
from benchmarks.workloads import Feed

TINY = "tiny"
NAMES = (*traffic.COUNTS, TINY, zoo.DECODER)
ROUNDS = 12
_MOST_SIZES = 24  # that a model is timed at, new and repeated; the tiny one takes more

LEGEND = """\
Each runtime gets each input once, in rounds that take turns; a time is the mean for one input. The
peers are compiled for dynamic shapes. Ratio is a row's time over relayq's: above 1, relayq is the
faster. A new size is set against the mean of the next two calls at that size, after one call at a
larger size; those figures are medians over the sizes."""


def parse_arguments() -> argparse.Namespace:
    parser = arguments.parser("benchmarks.sizes", __doc__, NAMES, known=NAMES)
    positive = arguments.at_least(1)
    add = parser.add_argument
    add("--threads", type=positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--samples", type=positive, metavar="N", help=f"inputs to time; default: {traffic.COUNTS}")
    add("--rounds", type=positive, default=ROUNDS, metavar="N", help="turns of each runtime")
    add("--reuse", action="store_true", help="keep relayq's quantized files if its code changes")
    return parser.parse_args()


def entrants(inputs: Traffic, reuse: bool) -> dict[str, Start]:
    """relayq comes first. A model with no calibration data runs in float."""
    contenders = KeptContenders(inputs.source, inputs.calibration, reuse=reuse)
    starts = contenders.by_name()
    if inputs.calibration:
        return {name: start for name, start in starts.items() if name != RELAYQ_FLOAT}
    return {name: starts[name] for name in (RELAYQ_FLOAT, ONNXRUNTIME_FLOAT, OPENVINO_FLOAT)}


def race(
    starts: Mapping[str, Start], inputs: Traffic, thread_counts: Sequence[int], rounds: int
) -> dict[str, Result]:
    results = {name: Result() for name in starts}
    for threads in thread_counts:
        runners = {}
        for name in working(results):
            with noting_failure(name, results[name]):
                runners[name] = starts[name](threads, None)
                runners[name](inputs.warm_up)
        seconds = dict.fromkeys(runners, 0.0)
        for turn in range(rounds):
            for name in working(results):
                time.sleep(PAUSE_SECONDS)
                with noting_failure(name, results[name]):
                    feeds = inputs.feeds[turn::rounds]
                    seconds[name] += sum(_seconds(runners[name], feed) for feed in feeds)
        for name in working(results):
            # The turns have different inputs, so only together do they make a round.
            results[name].rounds_ms[threads] = [1e3 * seconds[name] / len(inputs.feeds)]
    return results


def lead_row(name: str, results: Mapping[str, Result], thread_counts: Sequence[int]) -> str:
    ours, *others = results
    cells = [name, ours]
    for threads in thread_counts:
        times = {peer: t for peer in others if (t := results[peer].latency_ms.get(threads))}
        own, best = results[ours].latency_ms.get(threads), min(times, key=times.get, default=None)
        cells += [best, table.number(times[best] / own, 2)] if own and best else ["", ""]
    return table.line(cells)


def novelty_row(
    name: str, threads: int, run: Callable[[Feed], object], warm_up: Feed, feeds: Sequence[Feed]
) -> str:
    """`run` has met none of the sizes of `feeds`."""
    run(warm_up)
    # A copy is as warm in the cache the first time as the others.
    times = np.array([[_seconds(run, copy.deepcopy(feed)) for _ in range(3)] for feed in feeds])
    new, repeated = times[:, 0], times[:, 1:].mean(1)
    figures = [
        table.milliseconds(1e3 * statistics.median(repeated)),
        table.number(1e6 * statistics.median(new - repeated), 0),
        table.number(100 * statistics.median(new / repeated - 1), 1),
    ]
    return table.line([name, str(threads), str(len(feeds)), *figures])


def one_of_each_size(feeds: Sequence[Feed]) -> list[Feed]:
    return list({tuple(x.shape for x in feed.values()): feed for feed in feeds}.values())


def tiny_rows(thread_counts: Sequence[int]) -> Iterator[str]:
    """Two small layers, so that the cost of a size is not lost in the work."""
    rng = np.random.default_rng(0)
    first, second = (relayq.const(rng.standard_normal((32, 32), np.float32)) for _ in range(2))
    x = relayq.var("x", shape=("rows", 32))
    mod = relayq.IRModule.from_expr(
        relayq.nn.dense(relayq.nn.relu(relayq.nn.dense(x, first)), second)
    )
    counts = [129, *rng.permutation(128) + 1]
    warm_up, *feeds = ({"x": rng.standard_normal((rows, 32), np.float32)} for rows in counts)
    qmod = relayq.quantize(mod, None, feeds[:16])
    for threads in thread_counts:
        yield novelty_row(
            TINY, threads, runner(relayq.build(qmod, threads=threads)), warm_up, feeds
        )


def _seconds(run: Callable[[Feed], object], feed: Feed) -> float:
    start = time.perf_counter()
    run(feed)
    return time.perf_counter() - start


def main() -> int:
    args = parse_arguments()
    sheet = table.Table(args.threads, accuracy=False, int8_share=False)
    print(this_machine(["relayq", "numba", "onnxruntime", "openvino", "nncf"]), flush=True)
    races, leads, novelties, tokens, notes, failed = [], [], [], [], [LEGEND], False
    for name in args.names:
        print(f"Timing {name}.", file=sys.stderr)
        try:
            if name == TINY:
                novelties += tiny_rows(args.threads)
            elif name == zoo.DECODER:
                qmod = decoding.quantized(zoo.model_path(name, args.data), args.reuse)
                tokens += (row for n in args.threads for row in decoding.rows(qmod, n, args.rounds))
            else:
                inputs = traffic.load(name, args.data, args.samples)
                starts = entrants(inputs, args.reuse)
                results = race(starts, inputs, args.threads, args.rounds)
                races.append(sheet.rows(name, results))
                leads.append(lead_row(name, results, args.threads))
                ours = RELAYQ_INT8 if RELAYQ_INT8 in starts else RELAYQ_FLOAT
                failed |= bool(results[ours].failure)
                feeds = one_of_each_size(inputs.feeds)[:_MOST_SIZES]
                for threads in results[ours].latency_ms:
                    run = starts[ours](threads, None)
                    novelties.append(novelty_row(name, threads, run, inputs.warm_up, feeds))
        except zoo.Unavailable as reason:
            notes.append(f"{name} was left out: {reason}.")

    peer = [x for n in args.threads for x in (f"Fastest peer, {table.threads(n)}", "Ratio")]
    extra = [
        "Threads",
        "Sizes",
        "Repeated, ms",
        "A new size adds, microseconds",
        "A new size adds, %",
    ]
    tables = {
        sheet.header(): races,
        table.header(["Model", "Runtime"], peer): leads,
        table.header(["Model"], extra): novelties,
        decoding.header(): tokens,
    }
    blocks = ["\n".join([header, *rows]) for header, rows in tables.items() if rows]
    print("", "\n\n".join([*blocks, *notes]), sep="\n")
    return 0 if blocks and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
