"""Kernel generators. Their sources are in the repository's `kernels/` folder."""

from pathlib import Path

if not Path(__file__).with_name("cpu").is_dir():  # a clone for which Git made no symbolic links
    __path__.append(str(Path(__file__).parents[2] / "kernels"))
