"""MLPerf Tiny's int8 models on emulated Cortex-M cores, beside CMSIS-NN and TensorFlow Lite Micro.

Instructions are counted under `qemu-system-arm -icount shift=0`, on mps2-an386 and mps3-an547.

The peers are not run, since their counts are repeatable. CMSIS-NN, at commit 99f736a6, was built by
arm-none-eabi-gcc 12.2 with -O3, and each layer called the kernel that TensorFlow Lite Micro would,
with no interpreter. The arena is from the `tflite-micro` package on a 64-bit host, where its
bookkeeping is somewhat larger than on a chip. Its tensors alone take 16,000, 49,152, 73,728 and
768 bytes.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import relayq
from relayq.export.bundle import Bundle

CORES = ("cortex-m4", "cortex-m55")


class Peer(NamedTuple):
    instructions: tuple[int, int]  # of CMSIS-NN, on each core
    kernel_bytes: int  # on the M4
    arena_bytes: int


PEERS = {
    "kws_ref_model": Peer((7_840_000, 1_780_000), 22_204, 24_272),
    "pretrainedResnet_quant": Peer((29_870_000, 4_800_000), 17_984, 55_984),
    "vww_96_int8": Peer((24_710_000, 6_420_000), 25_124, 103_680),
    "ad01_int8": Peer((579_000, 147_000), 6_516, 3_984),
}


def counted(path: Path, core: str, folder: Path) -> tuple[int, Bundle]:
    """The instructions of one inference, whose bytes must be the interpreter's."""
    mod, _ = relayq.frontend.from_tflite(path)
    bundle = relayq.export.to_bundle(mod, folder, target=core)
    codes = np.random.default_rng(0).integers(-128, 128, bundle.inputs[0].shape, np.int8)
    codes.tofile(folder / "in.raw")
    command = ["make", "--silent", "-C", str(folder), "run", "FILES=in.raw out.raw"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    if (folder / "out.raw").read_bytes() != relayq.build(mod, target="reference")(codes).tobytes():
        raise SystemExit(f"{path.name} gives other bytes on {core}")
    return int(printed.split()[0]), bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder with MLPerf Tiny's .tflite files")
    models, ratios = parser.parse_args().models, []
    print("| Model | Instructions, M4 | M55 | RAM, bytes | Flash, bytes | Stack, bytes |")
    print("| --- " * 6 + "|")
    for name, peer in PEERS.items():
        path = models / f"{name}.tflite"
        with tempfile.TemporaryDirectory() as folder:
            counts, (bundle, _) = zip(*(counted(path, x, Path(folder)) for x in CORES), strict=True)
        ratios.append(np.divide(counts, peer.instructions))
        flash = bundle.flash_size / (peer.kernel_bytes + path.stat().st_size)
        cells = [f"{n / 1e6:.3g} M ({r:.2f})" for n, r in zip(counts, ratios[-1], strict=True)]
        cells.append(f"{bundle.ram_size:,} ({bundle.ram_size / peer.arena_bytes:.2f})")
        cells += [f"{bundle.flash_size:,} ({flash:.2f})", f"{bundle.stack_size}"]
        print(f"| `{name}` | {' | '.join(cells)} |")
    means = (f"{statistics.geometric_mean(each):.2f}" for each in zip(*ratios, strict=True))
    print(f"| Geometric mean | {' | '.join(means)} | | | |")


if __name__ == "__main__":
    main()
