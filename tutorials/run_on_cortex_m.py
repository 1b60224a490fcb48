"""From a float model and a few dozen pictures to an answer on an emulated Cortex-M4.

Run it as `python tutorials/run_on_cortex_m.py [FOLDER]`. On Debian it needs the packages make,
gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm. The bundle stays in FOLDER, if
one is given.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import relayq

DIGITS = Path(__file__).parent / "digits"


def main(folder: Path) -> None:
    # A folder of pictures, as your camera would take them.
    data, pictures = np.load(DIGITS / "data.npz"), folder / "pictures"
    pictures.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(data["calibration"][:48]):
        Image.fromarray(np.uint8(image[0] * 255)).save(pictures / f"{number}.png")

    # The model was trained on values from 0 to 1. The quantized one takes the pixels themselves.
    mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")
    dataset = relayq.data.load(pictures, mod, params, image_mode="0to1")
    qmod = relayq.quantize(mod, params, dataset, target="cortex-m4", fold_preprocessing=True)

    # With integers at both ends it needs no float. It is refused if it does not fit the chip.
    chip = {"ram": 16 << 10, "flash": 128 << 10}
    bundle = relayq.export.to_bundle(
        qmod, folder, shape=(1, 8, 8, 1), target="cortex-m4", integer_io=True, **chip
    )
    print(f"flash: {bundle.flash_size:,} bytes")
    print(f"RAM: {bundle.ram_size:,} bytes, and {bundle.stack_size} of stack")

    np.uint8(data["images"][0] * 255).tofile(folder / "pixels.raw")
    command = ["make", "--silent", "-C", str(folder), "run", "FILES=pixels.raw scores.raw"]
    print(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout, end="")

    (output,) = bundle.outputs
    scores = np.fromfile(folder / "scores.raw", output.dtype) * output.scales
    print(f"The core reads a {scores.argmax()}; the picture is of a {data['labels'][0]}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary))
