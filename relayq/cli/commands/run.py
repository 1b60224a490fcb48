"""Run a model on pictures or arrays: show its best classes, or keep its outputs.

examples:
  relayq run resnet.rq --data cat.jpg --image-mode 0to1 --labels classes.txt --top-k 3
  relayq run detector.rq --data frames/ -o outputs.npz

-o joins each output's samples along the first axis. Where their shapes differ,
a .npz file has NAME/0, NAME/1, ... instead.
"""

import argparse
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from relayq.cli import classes, inputs, models
from relayq.cli.destinations import SIGNATURE, check_outputs, npy_header
from relayq.cli.output import Result
from relayq.errors import Error
from relayq.host.files import atomic_write, quoted
from relayq.host.limits import require_memory
from relayq.ir import Array
from relayq.passes.quantization.profiling.dataset import Batch
from relayq.report.text import printable
from relayq.runtime.state import State, pairs_of

Outputs = Mapping[str, Array]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="keep the outputs: .npz by name, or .npy for one"
    )
    models.add_arguments(parser)
    inputs.add_arguments(parser, required=True)
    classes.add_arguments(parser)
    models.add_build_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    _require_suffix(args.output, ".npz", ".npy")
    mod = models.load(args)
    dataset = inputs.load(args, mod, minibatch=None)
    assert dataset is not None
    state = State(mod.main, pairs_of(mod) if dataset.in_chunks else ())
    shown = state.without_state(mod.main.outputs)
    if not shown:
        raise Error("every output of the model is state, so a stream has nothing to show")
    ranking = classes.Ranking(args, shown[0].shape)
    if len(shown) > 1:
        _require_suffix(args.output, ".npz")
    check_outputs([args.output], [args.model, *dataset.files])
    model = models.build(mod, args)
    stream = model.stream() if dataset.in_chunks else None
    results, kept, kept_bytes = [], [], 0
    for batch in tqdm(dataset, "running", unit="batch", disable=None, leave=False):
        if stream and batch.starts_recording:
            stream.reset()
        given = (stream or model).run(batch)
        for name, outputs in _by_sample(batch, given, dataset.outputs_batched):
            results.append(_facts(name, outputs, ranking))
            if args.output:
                kept.append(outputs)
                kept_bytes += sum(array.nbytes for array in outputs.values())
                require_memory(2 * kept_bytes, "keeping every output")
    lines = [line for result in results for line in _lines(result)]
    if args.output:
        _write(_gathered(kept, dataset.batched or bool(dataset.pictures)), args.output)
        lines.append(f"Wrote {quoted(args.output)}.")
    return Result("\n".join(lines), {"results": results, "output": args.output})


def _require_suffix(path: str | None, *suffixes: str) -> None:
    if path and not path.lower().endswith(suffixes):
        raise Error(f"the name {quoted(path)} must end in {' or '.join(suffixes)}")


def _by_sample(batch: Batch, outputs: Outputs, batched: bool) -> Iterator[tuple[str, Outputs]]:
    """Outputs that do not have a row for each sample, as a detector's may not, stay together."""
    if batched:
        for row, name in enumerate(batch.samples):
            yield name, {key: array[row : row + 1] for key, array in outputs.items()}
    else:
        first, *others = batch.samples
        yield f"{first} to {others[-1]}" if others else first, outputs


def _facts(name: str, outputs: Outputs, ranking: classes.Ranking) -> dict[str, Any]:
    def brief(key: str, array: Array) -> dict[str, Any]:
        low, high = (array.min(), array.max()) if array.size else (None, None)
        kind = {"name": key, "dtype": array.dtype.name, "shape": array.shape}
        return {**kind, "min": low, "max": high}

    best = ranking.best(*next(iter(outputs.items())))
    return {"sample": name, "top": best, "outputs": [brief(*item) for item in outputs.items()]}


def _lines(result: dict[str, Any]) -> Iterator[str]:
    yield printable(result["sample"])
    for entry in result["top"] or ():
        line = f"  {entry['index']:6}  {entry['score']:10.4f}  {entry['label'] or ''}"
        yield printable(line.rstrip())
    for out in result["outputs"][bool(result["top"]) :]:
        ends = [] if out["min"] is None else [f"{float(out[end]):g}" for end in ("min", "max")]
        span = f", {' to '.join(dict.fromkeys(ends))}" if ends else ""
        yield printable(f"  {out['name']}: {out['dtype']}{list(out['shape'])}{span}")


def _gathered(samples: Sequence[Outputs], batched: bool) -> dict[str, Array]:
    """One array for each output, or one for each sample where their shapes differ."""
    arrays = {}
    for name, first in samples[0].items():
        parts = [sample[name] for sample in samples]
        if any(part.shape != first.shape for part in parts):
            arrays.update({f"{name}/{index}": part for index, part in enumerate(parts)})
        elif batched and first.shape[:1] == (1,):
            arrays[name] = np.concatenate(parts)
        else:
            arrays[name] = np.stack(parts) if len(parts) > 1 else first
    return arrays


def _write(arrays: Mapping[str, Array], path: str) -> None:
    with atomic_write(path) as stream:
        if path.lower().endswith(".npy"):
            if len(arrays) > 1:
                raise Error("the samples give outputs of different shapes; keep them in a .npz")
            array = np.require(next(iter(arrays.values())), requirements="C")
            stream.write(npy_header(array))
            stream.write(array.reshape(-1).view(np.uint8).data)
            return
        # Not `np.savez`, whose own keywords could be the names of outputs.
        with zipfile.ZipFile(stream, "w") as archive:
            archive.comment = SIGNATURE.encode()
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
