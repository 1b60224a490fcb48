"""One profile from a command's data and the profiles that it names."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor

import relayq
from relayq.cli import values
from relayq.data import Dataset
from relayq.errors import Error
from relayq.host.files import PathLike
from relayq.ir import IRModule
from relayq.passes.quantization.profiling.profile import Profile
from relayq.passes.quantization.profiling.profile_file import samples_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--load-profile",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE.yaml",
        help="profiles to use; they merge with each other and with --data",
    )
    parser.add_argument(
        "--workers", type=values.positive, metavar="N", help="share --data among N processes"
    )


def files(paths: Iterable[str | None]) -> list[PathLike]:
    """Each profile is two."""
    return [file for path in paths if path is not None for file in (path, samples_path(path))]


def gather(args: argparse.Namespace, mod: IRModule, dataset: Dataset | None) -> Profile:
    profiles = [relayq.load_profile(path) for path in args.load_profile]
    if dataset is not None and args.workers:
        # A fork would copy the locks of threads that the workers do not have.
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as executor:
            profiles.append(relayq.profile(mod, None, dataset, executor=executor))
    elif dataset is not None:
        profiles.append(relayq.profile(mod, None, dataset))
    if not profiles:
        raise Error("a profile is made from data: give --data or --load-profile")
    return functools.reduce(Profile.merge, profiles)
