"""From an ONNX file to a C program that needs no Python.

    python tutorials/run_from_c.py [FOLDER]

It needs `make` and a C compiler. The files stay in FOLDER, if you give one.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import relayq

DIGITS = Path(__file__).parent / "digits"
scratch = tempfile.TemporaryDirectory()
folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch.name)

# 1. Import and quantize the model, as in the quickstart.

data = dict(np.load(DIGITS / "data.npz"))
mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")
qmod = relayq.quantize(mod, params, data["calibration"])

# 2. Write the bundle. It is for one shape, here one image a call, and for this processor;
# target="cpu:avx2" or "cpu:neon-dot" would make it for any processor of that kind.

relayq.export.to_bundle(qmod, folder, name="digits", shape=(1, 1, 8, 8))
for path in sorted(folder.iterdir()):
    print(f"{path.name:22}{path.stat().st_size:8,} bytes")

# 3. It comes with a program that reads and writes raw arrays. Build that, and try one image.

image = data["images"][:1]
image.tofile(folder / "image.raw")
subprocess.run(["make", "--silent"], cwd=folder, check=True)
subprocess.run(["./digits", "image.raw", "logits.raw"], cwd=folder, check=True)
same = (folder / "logits.raw").read_bytes() == relayq.build(qmod)(image).tobytes()
print(f"\nC gives the same bytes as in Python: {same}")

# 4. With a bound in place of a shape, each call gives its own size.

relayq.export.to_bundle(qmod, folder / "any", name="digits", max_shape=(64, 1, 8, 8))
data["images"][:5].tofile(folder / "any" / "images.raw")
subprocess.run(["make", "--silent"], cwd=folder / "any", check=True)
command = ["./digits", "-s", "batch=5", "images.raw", "logits.raw"]
print(subprocess.check_output(command, cwd=folder / "any", text=True))

# 5. Now a program of your own. The header has the size of everything and you own all the
# memory, so this one needs no malloc. With the weights embedded, it needs no file either.

folder /= "embedded"
relayq.export.to_bundle(qmod, folder, name="reader", shape=(1, 1, 8, 8), embed_weights=True)

(folder / "read_digits.c").write_text(r"""
#include <stdalign.h>
#include <stdio.h>
#include "reader.h"

int main(void)
{
    static alignas(READER_ALIGNMENT) char workspace[READER_WORKSPACE_SIZE];
    reader_memory memory = {.workspace = workspace, .workspace_size = sizeof workspace};
    float image[READER_INPUT_IMAGE_ELEMENTS], logits[READER_OUTPUT_LOGITS_ELEMENTS];

    while (fread(image, sizeof image, 1, stdin) == 1) {
        int status = reader_run(&memory, image, logits), best = 0;
        if (status != READER_STATUS_OK) {
            fprintf(stderr, "%s\n", reader_status_text(status));
            return 1;
        }
        for (int digit = 1; digit < READER_OUTPUT_LOGITS_ELEMENTS; digit++)
            if (logits[digit] > logits[best]) best = digit;
        printf("%d\n", best);
    }
    return 0;
}
""")
command = ["cc", "-O2", "read_digits.c", "reader.o", "-lm", "-o", "read_digits"]
subprocess.run(command, cwd=folder, check=True)

answers = subprocess.check_output(["./read_digits"], input=data["images"].tobytes(), cwd=folder)
right = np.sum(np.array(answers.split(), int) == data["labels"])
size = (folder / "read_digits").stat().st_size
print(f"A program of {size:,} bytes reads {right} of {len(data['labels'])} digits correctly.")
scratch.cleanup()

# docs/bundles.md has state, threads, integer inputs and outputs, and cross-compiling.
