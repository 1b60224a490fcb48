"""Find the layer that loses a model's accuracy, see why it does, and mend it with a budget.

    python tutorials/mend_accuracy.py [REPORT.html]

It uses the network and the digits of the quickstart, so nothing is downloaded.
"""

import sys
from pathlib import Path

import numpy as np

import relayq

DIGITS = Path(__file__).parent / "digits"

mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")
data = dict(np.load(DIGITS / "data.npz"))
calibration, images, labels = data["calibration"], data["images"], data["labels"]

# This network quantizes well, so give it a fault that trained networks often have: one channel far
# louder than the rest. The next layer's weights undo the gain, so in float nothing changes.

gain = np.ones(64, np.float32)
gain[7] = 400
params["onnx::Conv_50"] = params["onnx::Conv_50"] * gain[:, None, None, None]
params["onnx::Conv_51"] = params["onnx::Conv_51"] * gain
params["onnx::Conv_53"] = params["onnx::Conv_53"] / gain[:, None, None]


def accuracy(module, weights=None):
    return np.mean(relayq.build(module, weights)(images).argmax(axis=1) == labels)


# 1. The loss. The default mode, "auto", would notice and mend this one. A named mode does what it
# is told, and warns.

qmod = relayq.quantize(mod, params, calibration, calibrate_mode="max")
print(f"accuracy in float: {accuracy(mod, params):.1%}")
print(f"accuracy in int8: {accuracy(qmod):.1%}\n")

# 2. Find it. "so far" is the SQNR of each layer's result as the model computes it, so it is poor
# everywhere after a fault. "own" gives each layer exact inputs, so it is poor only at the fault.

report = relayq.compare(mod, params, qmod, images[:64])
print(report)
if len(sys.argv) > 1:
    report.to_html(sys.argv[1])  # the same figures, with plots and histograms

[guilty] = report.worst(1)
print(f"\nguilty layer: {guilty.name}")

# 3. See why. Cut both models at the tensor that the layer reads, and look at it. The int8 model
# gives the codes that it stores.

values = relayq.build(relayq.cut(mod, outputs=guilty.input_tensor), params)(calibration)
codes = relayq.build(relayq.cut(qmod, outputs=guilty.input_tensor))(calibration)
peaks, top_codes = values.max(axis=(0, 2, 3)), codes.max(axis=(0, 2, 3))
print(f"loudest channel: {peaks.argmax()}, which reaches {peaks.max():.0f}")
print(f"a typical channel reaches {np.median(peaks):.1f}: code {np.median(top_codes):.0f} of 255\n")

# 4. Mend it. One scale cannot serve both kinds of channel, so the layer is better off in float.
# `skip=[guilty.name]` would do that. A budget finds such layers itself, and checks the result.

mended = relayq.quantize(mod, params, calibration, calibrate_mode="max", min_sqnr_db=35)
print(relayq.layers(mended))

[logits] = relayq.compare(mod, params, mended, images).outputs
print(f"\nSQNR with the budget: {logits.sqnr_db:.1f} dB")
print(f"accuracy with the budget: {accuracy(mended):.1%}")

# A budget can be in your own terms too: pass `metric=`, a function from a built model to its
# score, and `max_drop=`. docs/guides/accuracy.md has the details.
