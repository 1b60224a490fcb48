"""Where the benchmark's models are, and how missing ones are made."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
# Other people's models and data, which are not part of the repository.
SHARED = REPOSITORY.parent / "shared"

CONVOLUTIONAL = ("resnet18", "resnet50", "mobilenetv2")
TRANSFORMERS = ("minilm", "distilbert", "vit")
REFERENCE = CONVOLUTIONAL + TRANSFORMERS
DETECTORS = ("yolox_nano", "fastestdet")
MOBILE = ("mobilenetv3", "efficientnet", *DETECTORS)
SMALL = (
    "mnist-8",
    "version-RFB-320",
    "silero_vad_16k_sequence",
    "ch_ppocr_mobile_v2.0_cls_infer",
    "super-resolution",
)

GROUPS = {"reference": REFERENCE, "mobile": MOBILE, "small": SMALL}
MODELS = REFERENCE + MOBILE + SMALL
# Their files are read from the shared folder; the others are exported.
THIRD_PARTY = DETECTORS + SMALL
# The benchmark of changing sizes runs these, and only it runs the last two.
DETECTOR, VOICE, DECODER = "yolox_nano", "piper", "smollm2"

_EXPORT_NEEDS = ("torch", "transformers", "onnxscript", "huggingface_hub")


class Unavailable(Exception):
    """A model or its data is not here. The message says how to get it."""


def has_random_weights() -> bool:
    """Where the model hub cannot be reached, the reference models can still be timed."""
    return os.environ.get("RELAYQ_RANDOM_WEIGHTS", "0") not in ("", "0")


def folder() -> Path:
    """Holds the exported models and their quantized files."""
    path = Path(os.environ.get("RELAYQ_ZOO") or _default_folder())
    path = path / "random" if has_random_weights() else path
    path.mkdir(parents=True, exist_ok=True)
    return path.resolve()


def _default_folder() -> Path:
    import platformdirs  # noqa: PLC0415 - only if it is needed

    return platformdirs.user_cache_path("relayq-zoo")


def model_path(name: str, data: Path = SHARED) -> Path:
    """A model's ONNX file. One from the hub is exported on first use."""
    if name in THIRD_PARTY:
        return require(data / "models/onnx" / f"{name}.onnx")
    if name not in (*MODELS, VOICE, DECODER):
        raise ValueError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    path = folder() / f"{name}.onnx"
    if not path.exists():
        if not all(map(find_spec, _EXPORT_NEEDS)):
            raise Unavailable(f"{path} is absent, and exporting it needs `pip install '.[zoo]'`")
        # A process of its own keeps PyTorch's threads away from what is timed.
        command = [sys.executable, "-m", "benchmarks.export", name, str(path)]
        if subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.DEVNULL).returncode:
            raise RuntimeError(f"cannot export {name}; with no hub, set RELAYQ_RANDOM_WEIGHTS=1")
    return path


def kept(
    source: Path,
    calibration: Iterable[Mapping[str, Any]],
    tool: str,
    version: bytes,
    file: str,
    write: Callable[[Path], None],
) -> Path:
    """A quantized file, made again only for another model, data or version of the tool."""
    digest = hashlib.sha256(version)
    digest.update(source.read_bytes())
    for feed in calibration:
        for array in feed.values():
            digest.update(array.tobytes())
    home = folder() / f"{source.stem}.{tool}.{digest.hexdigest()[:12]}"
    if not home.exists():
        with TemporaryDirectory(dir=home.parent) as scratch, redirect_stdout(sys.stderr):
            draft = Path(scratch) / "draft"
            draft.mkdir()
            write(draft / file)
            try:
                draft.rename(home)
            except OSError:
                if not home.exists():  # else another process has just made the same
                    raise
    return home / file


def require(path: Path) -> Path:
    if not path.exists():
        raise Unavailable(f"{path} is absent (third-party files are not part of the repository)")
    return path
