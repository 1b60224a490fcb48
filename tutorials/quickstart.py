"""Quantize a trained network to int8, and see what that costs and what it gains.

The network reads handwritten digits of 8 by 8 pixels. It ships in `digits/` beside this file,
with its data, so nothing is downloaded.
"""

import timeit
from pathlib import Path

import numpy as np

import relayq

DIGITS = Path(__file__).parent / "digits"

# 1. Import the model. `mod` is its graph and `params` is a dict of its weights.

mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")

# 2. Quantize it. To choose a scale for each tensor, relayq has to see the values that flow
# through the network, so give it some typical inputs. They need no labels.

data = dict(np.load(DIGITS / "data.npz"))
qmod = relayq.quantize(mod, params, data["calibration"])

# The result is a module like the first, with its weights inside. Ask what became of each layer:

print(f"{'layer':24}{'multiply-adds':>15}  precision")
for layer in relayq.layers(qmod):
    print(f"{layer.name:24}{layer.macs:15,}  {layer.precision}")

# 3. Build both forms for this processor. The first build compiles kernels; later ones find
# them in a cache. A built model is a function from arrays to arrays.

float_model = relayq.build(mod, params, threads=1)
int8_model = relayq.build(qmod, threads=1)

# 4. Compare them, on digits that neither training nor calibration saw.

images, labels = data["images"], data["labels"]


def accuracy(model):
    return 100 * np.mean(model(images).argmax(axis=1) == labels)


def kilobytes(module, weights=()):
    """Every array that the model holds: weights, biases, and the scales that int8 adds."""
    attributes = [value for node in module.main.nodes for value in node.attrs.values()]
    return sum(a.nbytes for a in [*attributes, *weights] if isinstance(a, np.ndarray)) / 1e3


def milliseconds(model, batch):
    return 1e3 * np.median(timeit.repeat(lambda: model(batch), number=1, repeat=25))


figures = {
    "accuracy, %": (accuracy(float_model), accuracy(int8_model)),
    "size, kB": (kilobytes(mod, params.values()), kilobytes(qmod)),
}
for batch in images[:1], images:
    figures[f"latency at batch {len(batch)}, ms"] = (
        milliseconds(float_model, batch),
        milliseconds(int8_model, batch),
    )

print(f"\n{'':26}{'float':>9}{'int8':>9}")
for name, (in_float, in_int8) in figures.items():
    print(f"{name:26}{in_float:#9.4g}{in_int8:#9.4g}")

# For your own model, change the path in step 1 and the inputs in step 2. If accuracy drops,
# docs/guides/accuracy.md shows what to do.
