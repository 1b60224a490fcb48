"""Print the latency and accuracy of relayq, ONNX Runtime and OpenVINO as a Markdown table."""

import argparse
import sys
from pathlib import Path

from benchmarks import arguments, peers, runs, summary, table, workloads, zoo
from benchmarks.contenders import (
    ONNXRUNTIME_FLOAT,
    OPENVINO_FLOAT,
    RELAYQ_FLOAT,
    RELAYQ_INT8,
    KeptContenders,
)
from benchmarks.machine import this_machine
from benchmarks.measure import ROUNDS, measure


def parse_arguments() -> argparse.Namespace:
    parser = arguments.parser("benchmarks", __doc__, zoo.MODELS)
    positive = arguments.at_least(1)
    add = parser.add_argument
    add("--threads", type=positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--batch", type=positive, default=1, metavar="N", help="time this many samples a call")
    add(
        "--tokens", type=positive, default=workloads.TOKENS, metavar="N", help="time text this long"
    )
    add("--target", choices=peers.ONEDNN_NAMES, help="hold relayq and OpenVINO to this")
    add("--no-float", action="store_true", help="leave out the float builds")
    add("--samples", type=arguments.at_least(0), metavar="N", help="score on N; 0 only times")
    add("--rounds", type=positive, default=ROUNDS, metavar="N", help="timed bursts of each runtime")
    add("--profile", action="store_true", help="also print where relayq int8's time goes")
    add("--reuse", action="store_true", help="keep relayq's quantized files if its code changes")
    add("--json", type=Path, metavar="FILE", help="also write the run here, after each model")
    add("--processor", metavar="NAME", help="what the manual calls this processor, such as 'Zen 3'")
    return parser.parse_args()


def new_run(args: argparse.Namespace, has_data: bool) -> runs.Run:
    machine = this_machine(["relayq", "numba", "onnxruntime", "openvino", "nncf"])
    settings = runs.Settings(
        args.batch, args.tokens, args.target, args.rounds, args.samples, args.no_float, args.reuse,
        random=zoo.has_random_weights() or not has_data,
    )  # fmt: skip
    return runs.Run(args.processor or machine.processor, machine, settings)


def main() -> int:
    args = parse_arguments()
    left_out: tuple[str, ...] = ()
    if args.no_float:
        left_out += (RELAYQ_FLOAT, ONNXRUNTIME_FLOAT, OPENVINO_FLOAT)
    if args.target:
        peers.hold_openvino_to(args.target)
        left_out += ("ONNX Runtime",)
    has_data = (args.data / "data").is_dir()
    sheet = table.Table(args.threads, accuracy=has_data and args.samples != 0)
    run = new_run(args, has_data)
    print(run.machine)
    held = f"; held to {args.target}" if args.target else ""
    print(
        f"Batch {args.batch}; {args.tokens} tokens for text{held}.\n\n{sheet.header()}", flush=True
    )

    notes, failed = [table.LEGEND], False
    for name in dict.fromkeys(args.names):
        if args.batch > 1 and name in workloads.BATCH_IS_FIXED:
            notes.append(f"{name} was left out: its file fixes the batch at 1.")
            continue
        try:
            source = zoo.model_path(name, args.data)
            workload, remark = workloads.load_or_random(name, args.data, args.samples)
        except zoo.Unavailable as reason:
            notes.append(f"{name} was left out: {reason}.")
            continue
        notes += [remark] if remark else []
        contenders = KeptContenders(source, workload.calibration, args.target or "cpu", args.reuse)
        feed = workloads.timed_feed(name, workload.calibration, args.batch, args.tokens)
        results = measure(contenders, workload, feed, args.threads, args.rounds, left_out)
        print(sheet.rows(name, results), flush=True)
        run.models[name] = results
        if args.json:
            runs.save(run, args.json)
        if any(results[ours].failure for ours in results.keys() & {RELAYQ_INT8, RELAYQ_FLOAT}):
            failed = True
        elif args.profile:
            for threads in args.threads:
                profile = contenders.build(threads, contenders.quantized).profile(feed)
                notes.append(f"{name}, threads={threads}:\n\n```\n{profile}\n```")

    if run.models:
        notes[1:1] = [summary.speed_table([run]), summary.LEGEND]
    print("", "\n\n".join(notes), sep="\n")
    return 0 if run.models and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
