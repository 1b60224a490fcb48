"""Print the latency and accuracy of relayq, ONNX Runtime and OpenVINO as a Markdown table."""

import argparse
import sys
from pathlib import Path

from benchmarks import arguments, peers, summary, table, workloads, zoo
from benchmarks.contenders import ONNXRUNTIME_FLOAT, RELAYQ_FLOAT, RELAYQ_INT8, KeptContenders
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
    add("--chart", type=Path, metavar="FILE", help="also draw the speed-ups, as .svg or .png")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    left_out: tuple[str, ...] = (RELAYQ_FLOAT, ONNXRUNTIME_FLOAT) if args.no_float else ()
    if args.target:
        peers.hold_openvino_to(args.target)
        left_out += ("ONNX Runtime",)
    has_data = (args.data / "data").is_dir()
    sheet = table.Table(args.threads, accuracy=has_data and args.samples != 0)
    print(table.machine(["relayq", "numba", "onnxruntime", "openvino", "nncf"]))
    held = f"; held to {args.target}" if args.target else ""
    print(
        f"Batch {args.batch}; {args.tokens} tokens for text{held}.\n\n{sheet.header()}", flush=True
    )

    notes, measured, failed = [table.LEGEND], {}, False
    for name in args.names:
        try:
            source = zoo.model_path(name, args.data)
            workload, remark = workloads.load_or_random(name, args.data, args.samples)
        except zoo.Unavailable as reason:
            notes.append(f"{name} was left out: {reason}.")
            continue
        notes += [remark] if remark else []
        contenders = KeptContenders(source, workload.calibration, args.target or "cpu")
        batch = workloads.largest_batch(name, args.batch)
        feed = workloads.timed_feed(name, workload.calibration, batch, args.tokens)
        results = measure(contenders, workload, feed, args.threads, args.rounds, left_out)
        label = name if batch == args.batch else f"{name}, batch 1"
        print(sheet.rows(label, results), flush=True)
        measured[label] = results
        if any(results[ours].failure for ours in results.keys() & {RELAYQ_INT8, RELAYQ_FLOAT}):
            failed = True
        elif args.profile:
            for threads in args.threads:
                profile = contenders.build(threads, contenders.quantized).profile(feed)
                notes.append(f"{name}, threads={threads}:\n\n```\n{profile}\n```")

    if measured:
        notes[1:1] = [summary.headline(measured, args.threads), summary.LEGEND]
    if measured and args.chart:
        summary.draw(measured, args.threads, args.chart)
    print("", "\n\n".join(notes), sep="\n")
    return 0 if measured and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
