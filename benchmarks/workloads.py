"""Real inputs for each model, split into a part that calibrates and a part that scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks import zoo

Array = NDArray[Any]
Feed = dict[str, Array]
Runner = Callable[[Feed], Sequence[Array]]
T = TypeVar("T")

CALIBRATION_SAMPLES = 64
TOKENS = 128
_TEXT_MODELS = ("minilm", "distilbert")
# The peers cannot run these on more than one sample.
BATCH_IS_FIXED = ("mnist-8", "version-RFB-320", "silero_vad_16k_sequence", *zoo.DETECTORS)
# Each detector's input, the side of its pictures, and its value for white.
_DETECTORS = {"yolox_nano": ("images", 416, 255), "fastestdet": ("input.1", 352, 1)}


@dataclass(frozen=True)
class Workload:
    """Feeds of one sample each. No calibration sample is among those that score."""

    calibration: Sequence[Feed]
    evaluation: Sequence[Feed] = ()
    labels: Sequence[int] = ()  # of the evaluation samples, for a trained classifier
    # What is scored of an output, given the feed that made it.
    scored_part: Callable[[Feed, Array], Array] = lambda feed, output: output

    def outputs(self, run: Runner) -> list[Array]:
        """Each output of a model over all the evaluation feeds, joined along its first axis."""
        # The copy matters: a runtime may hand out a buffer that its next call overwrites.
        samples = [
            [self.scored_part(feed, np.array(output)) for output in run(feed)]
            for feed in self.evaluation
        ]
        return [np.concatenate(parts) for parts in zip(*samples, strict=True)]


def load(
    name: str,
    data: Path = zoo.SHARED,
    samples: int | None = None,
    calibration_samples: int = CALIBRATION_SAMPLES,
) -> Workload:
    """A model's workload, with at most `samples` evaluation feeds spread over all there are."""
    folder = zoo.require(data / "data")
    if name in zoo.SMALL:
        feeds, labels = _SMALL[name](folder)
        return Workload(feeds[::2], spread(feeds[1::2], samples), spread(labels[1::2], samples))
    if name in _TEXT_MODELS:
        return _sentence_workload(name, folder, samples, calibration_samples)
    return _photo_workload(name, folder, samples, calibration_samples)


def load_or_random(name: str, data: Path, samples: int | None) -> tuple[Workload, str | None]:
    """Without its data an exported model can still be timed; the remark then says so."""
    try:
        return load(name, data, samples), None
    except zoo.Unavailable as reason:
        if name in zoo.THIRD_PARTY:
            raise
        remark = f"{name} was calibrated and timed on random inputs, and not scored: {reason}."
        return _random_workload(name), remark


def _random_workload(name: str) -> Workload:
    rng = np.random.default_rng(0)
    if name in _TEXT_MODELS:
        return Workload([_text_feed(name, rng.integers(1000, 2000, TOKENS)) for _ in range(4)])
    return Workload([{"data": rng.standard_normal((1, 3, 224, 224), np.float32)} for _ in range(4)])


def timed_feed(name: str, feeds: Sequence[Feed], batch: int, tokens: int = TOKENS) -> Feed:
    """Text is run together to fill every place, since relayq's attention skips padding."""
    if name not in _TEXT_MODELS:
        return batched(feeds, batch)
    words = np.concatenate([feed["input_ids"][feed["attention_mask"] == 1] for feed in feeds])
    return batched(
        [_text_feed(name, row, tokens) for row in np.resize(words, (batch, tokens))], batch
    )


def batched(feeds: Sequence[Feed], size: int) -> Feed:
    """The first `size` feeds as one, going round again if there are too few."""
    chosen = [feeds[index % len(feeds)] for index in range(size)]
    return {name: np.concatenate([feed[name] for feed in chosen]) for name in feeds[0]}


def spread(items: Sequence[T], count: int | None) -> list[T]:
    if count is None or count >= len(items):
        return list(items)
    return [items[index * len(items) // count] for index in range(count)]


def photo_files(folder: Path) -> list[Path]:
    return sorted(zoo.require(folder / "imagenet-500").glob("*.jpg"))


def as_batch(pixels: Array) -> Array:
    """One image, from HWC or HW to float NCHW."""
    return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1)[None], np.float32)


def detector_feed(name: str, path: Path, size: Sequence[int] = ()) -> Feed:
    """A picture in BGR, at the detector's own size unless a width and a height are given."""
    key, side, white = _DETECTORS[name]
    width, height = size or (side, side)
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB").resize((width, height)))
    return {key: as_batch(pixels[..., ::-1]) / np.float32(255 / white)}


def _classifier_feed(name: str, path: Path) -> Feed:
    mean, std = (0.5, 0.5) if name == "vit" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with Image.open(path) as image:
        return {"data": as_batch((np.asarray(image.convert("RGB")) / 255 - mean) / std)}


def _photo_workload(name: str, folder: Path, samples: int | None, calibrating: int) -> Workload:
    files = photo_files(folder)
    seen = files[:: len(files) // calibrating][:calibrating]
    unseen = spread([path for path in files if path not in seen], samples)
    if name in zoo.DETECTORS:
        feed, labels = partial(detector_feed, name), []
    else:
        feed = partial(_classifier_feed, name)
        labels = [int(path.name.partition("_")[0]) for path in unseen]
    return Workload(list(map(feed, seen)), list(map(feed, unseen)), labels)


def _text_feed(name: str, tokens: Array, length: int = TOKENS) -> Feed:
    ids = np.pad(tokens.astype(np.int64), (0, length - tokens.size))[None]
    feed = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}
    return feed | {"token_type_ids": np.zeros_like(ids)} if name == "minilm" else feed


def sentences(folder: Path, file: str) -> list[list[str]]:
    """Each one's text, label and token ids."""
    text = zoo.require(folder / "sst2" / file).read_text(encoding="utf-8")
    return [line.split("\t") for line in text.splitlines()]


def _sentence_workload(name: str, folder: Path, samples: int | None, calibrating: int) -> Workload:
    seen = sentences(folder, "calibration.tsv")[:calibrating]
    unseen = spread(sentences(folder, "dev.tsv"), samples)
    calibration, evaluation = (
        [_text_feed(name, np.array(tokens.split(), np.int64)) for _, _, tokens in part]
        for part in (seen, unseen)
    )
    if name == "minilm":
        return Workload(calibration, evaluation, scored_part=_sentence_embedding)
    return Workload(calibration, evaluation, [int(label) for _, label, _ in unseen])


def _sentence_embedding(feed: Feed, tokens: Array) -> Array:
    embedding: Array = tokens[feed["attention_mask"] == 1].mean(0, keepdims=True)
    return embedding


_Labelled = tuple[list[Feed], list[int]]


def _resized_photos(folder: Path, size: tuple[int, int], mode: str, count: int) -> list[Array]:
    photos = []
    for path in [*photo_files(folder)[::-3][: count - 1], folder / "samples/astronaut.png"]:
        with Image.open(zoo.require(path)) as image:
            photos.append(as_batch(np.asarray(image.convert(mode).resize(size))))
    return photos


def _digits(folder: Path) -> _Labelled:
    with np.load(zoo.require(folder / "samples/mnist_1000.npz")) as file:
        images, labels = file["images"][::5], file["labels"][::5]
    return [{"Input3": as_batch(image) / 255} for image in images], labels.tolist()


def _faces(folder: Path) -> _Labelled:
    photos = _resized_photos(folder, (320, 240), "RGB", 48)
    return [{"input": (photo - 127) / 128} for photo in photos], []


def _speech(folder: Path) -> _Labelled:
    with np.load(
        zoo.require(folder.parent / "models/expected/silero_vad_16k_sequence.npz")
    ) as file:
        frames = file["in:input"]
    state = np.zeros((1, 1, 128), np.float32)
    return [{"input": part, "h": state, "c": state} for part in np.split(frames, 12)], []


def _text_lines(folder: Path) -> _Labelled:
    with np.load(zoo.require(folder / "samples/text_lines.npz")) as file:
        images, labels = file["images"], file["labels"]
    order = np.random.default_rng(0).permutation(len(images))
    return [{"x": as_batch(image / 127.5 - 1)} for image in images[order]], labels[order].tolist()


def _luma(folder: Path) -> _Labelled:
    return [{"input": photo / 255} for photo in _resized_photos(folder, (224, 224), "L", 16)], []


_SMALL: dict[str, Callable[[Path], _Labelled]] = {
    "mnist-8": _digits,
    "version-RFB-320": _faces,
    "silero_vad_16k_sequence": _speech,
    "ch_ppocr_mobile_v2.0_cls_infer": _text_lines,
    "super-resolution": _luma,
}
