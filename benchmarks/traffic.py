"""Inputs whose sizes vary as real ones do, and the models that take them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import workloads, zoo
from benchmarks.workloads import Feed

# How many inputs each runtime gets by default.
COUNTS = {"minilm": 288, "distilbert": 288, zoo.DETECTOR: 48, zoo.VOICE: 8}

_SIDES = range(224, 513, 32)  # the detector halves a picture five times
_CALIBRATION_PICTURES = 32
# The voice's ids for the letters that are also phonemes; a blank follows each.
_PHONEMES = {" ": 3} | {c: n for n, c in enumerate("abcdefhijklmnopqrstuvwxyz", 14)}
_BLANK, _START, _END = 0, 1, 2
_LONGEST_UTTERANCE = 60


@dataclass(frozen=True)
class Traffic:
    source: Path
    calibration: Sequence[Feed]  # none for a model that is timed in float
    feeds: Sequence[Feed]
    warm_up: Feed  # larger than any of them


def load(name: str, data: Path, count: int | None = None) -> Traffic:
    count, folder = count or COUNTS[name], zoo.require(data / "data")
    source = zoo.model_path(name, data)
    if name == zoo.DETECTOR:
        return _pictures(source, folder, count)
    if name == zoo.VOICE:
        return _utterances(source, folder, count)
    workload = workloads.load(name, data, count)
    feeds = [
        {key: array[:, : feed["attention_mask"].sum()].copy() for key, array in feed.items()}
        for feed in workload.evaluation
    ]
    return Traffic(source, workload.calibration, feeds, workload.calibration[0])


def _pictures(source: Path, folder: Path, count: int) -> Traffic:
    feed = partial(workloads.detector_feed, zoo.DETECTOR)
    files = workloads.photo_files(folder)
    sizes = np.random.default_rng(0).permutation(list(itertools.product(_SIDES, _SIDES)))
    feeds = list(map(feed, workloads.spread(files[1::2], count), itertools.cycle(sizes.tolist())))
    seen = [feed(path) for path in workloads.spread(files[::2], _CALIBRATION_PICTURES)]
    return Traffic(_of_any_size(source), seen, feeds, feed(files[0], [_SIDES[-1] + 32] * 2))


def _of_any_size(source: Path) -> Path:
    """The file fixes a height and a width, which none of its operators depends on."""

    def write(target: Path) -> None:
        model = onnx.load(source)
        del model.graph.value_info[:]
        (pictures,), (boxes,) = model.graph.input, model.graph.output
        for tensor, axis, name in (pictures, 2, "height"), (pictures, 3, "width"), (boxes, 1, "n"):
            tensor.type.tensor_type.shape.dim[axis].dim_param = name
        onnx.save(model, target)

    return zoo.kept(source, [], "any-size", b"", source.name, write)


def _utterances(source: Path, folder: Path, count: int) -> Traffic:
    """Spelling stands in for phonemes. With no noise, every runtime makes as much sound."""

    def feed(text: str) -> Feed:
        spoken = [_START, *(_PHONEMES[c] for c in text if c in _PHONEMES)]
        ids = np.array([[*(x for phoneme in spoken for x in (phoneme, _BLANK)), _END]], np.int64)
        lengths, scales = np.array([ids.size], np.int64), np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": lengths, "scales": scales}

    texts = [text for text, _, _ in workloads.sentences(folder, "dev.tsv")]
    short = (feed(text) for text in texts if len(text) <= _LONGEST_UTTERANCE)
    by_length = {each["input"].size: each for each in short}
    feeds = workloads.spread(list(by_length.values()), count)
    return Traffic(source, [], feeds, feed(" ".join(texts)[: 3 * _LONGEST_UTTERANCE // 2]))
