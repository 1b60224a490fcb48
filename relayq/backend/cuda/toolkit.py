"""What numba-cuda needs around it: NVIDIA's compiler library, NVVM, and a NumPy that it knows."""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from relayq.errors import Error

_USUAL_HOMES = ("/usr/local/cuda", "/opt/cuda")


def versions() -> list[str]:
    """Of what has a say in the PTX. A toolkit that is no package is known by its folder."""
    return [str(_version("numba-cuda")), _version("nvidia-nvvm") or str(home())]


def home() -> Path | None:
    """The CUDA toolkit that the environment names, that `nvcc` is in, or in a usual place."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named).resolve()
    beside_nvcc = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    folders = (*beside_nvcc, *map(Path, _USUAL_HOMES))
    return next((folder.resolve() for folder in folders if (folder / "nvvm").is_dir()), None)


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """numba-cuda can be imported, and compile, in this block. It leaves no trace outside."""
    with contextlib.ExitStack() as undo:
        if "row_stack" not in vars(np):  # NumPy 2.5 dropped it, and numba-cuda still overloads it
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
            undo.callback(vars(np).pop, "row_stack")
        if not _version("nvidia-nvvm") and "CUDA_HOME" not in os.environ and (folder := home()):
            os.environ["CUDA_HOME"] = str(folder)
            undo.callback(os.environ.pop, "CUDA_HOME")
        from cuda import pathfinder  # noqa: PLC0415 - from the extra

        try:
            yield
        except pathfinder.DynamicLibNotFoundError as problem:
            raise Error(
                f"a library of the CUDA toolkit was not found ({str(problem).splitlines()[0]}); "
                "install the cuda extra, or set CUDA_HOME to the toolkit's folder"
            ) from problem


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
