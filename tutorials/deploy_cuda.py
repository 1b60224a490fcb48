"""Deploy a quantized ResNet-18 on an NVIDIA GPU.

    pip install -e ".[cuda]" scikit-image huggingface_hub safetensors
    python tutorials/deploy_cuda.py

We take a trained network, quantize it in four ways, see what each costs in accuracy, and run the
best. With no GPU the script says so and runs on the CPU: only the target's name differs.
With the `mxnet` extra, the network comes from Gluon's model zoo.
"""

import functools
import sys
import timeit
import warnings
from importlib.util import find_spec

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import relayq
from relayq import nn

SHAPE = ("batch", 3, 224, 224)
STATISTICS = ("weight", "bias", "running_mean", "running_var")

# 1. Get the model. Gluon's weight server may be unreachable, so unless you pass --gluon-weights,
# the trained weights come from the model hub. They are for the same architecture.


def hub_weights():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def from_gluon():
    import mxnet  # noqa: PLC0415 - optional

    net = mxnet.gluon.model_zoo.vision.resnet18_v1(pretrained="--gluon-weights" in sys.argv)
    if "--gluon-weights" not in sys.argv:
        layers = [("conv1", "bn1")]
        for block in (f"layer{stage}.{number}" for stage in "1234" for number in "01"):
            layers += [(f"{block}.conv{i}", f"{block}.bn{i}") for i in "12"]
            layers += [(f"{block}.downsample.0", f"{block}.downsample.1")]
        names = [[f"{conv}.weight", *(f"{bn}.{s}" for s in STATISTICS)] for conv, bn in layers]
        weights = hub_weights()
        in_order = [weights[name] for group in names for name in group if name in weights]
        in_order += [weights["fc.weight"], weights["fc.bias"]]
        net.initialize()
        for parameter, value in zip(net.collect_params().values(), in_order, strict=True):
            parameter.set_data(mxnet.nd.array(value))
        net(mxnet.nd.zeros((1, 3, 32, 32)))  # Gluon sets its parameters up on the first call
    return relayq.frontend.from_mxnet(net, {"data": SHAPE})


def from_constructors():
    """Without MXNet, write the network down."""
    weights = {name: relayq.const(value) for name, value in hub_weights().items()}

    def layer(x, conv, bn, stride=1):
        weight = weights[f"{conv}.weight"]
        y = nn.conv2d(x, weight, strides=stride, padding=weight.shape[-1] // 2)
        return nn.batch_norm(y, *(weights[f"{bn}.{name}"] for name in STATISTICS))[0]

    x = nn.relu(layer(relayq.var("data", shape=SHAPE), "conv1", "bn1", stride=2))
    x = nn.max_pool2d(x, pool_size=3, strides=2, padding=1)
    for block in (f"layer{stage}.{number}" for stage in "1234" for number in "01"):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = nn.relu(x + layer(y, f"{block}.conv2", f"{block}.bn2"))
    features = nn.batch_flatten(nn.global_avg_pool2d(x))
    return relayq.IRModule.from_expr(
        nn.dense(features, weights["fc.weight"]) + weights["fc.bias"]
    ), {}


has_mxnet = find_spec("mxnet") is not None
mod, params = from_gluon() if has_mxnet else from_constructors()
print("ResNet-18 from", "Gluon's model zoo" if has_mxnet else "relayq.nn, as MXNet is absent")

# 2. Choose the target. Building for "cuda" raises an error that says what is missing.

try:
    target, float_model = "cuda", relayq.build(mod, params, target="cuda")
except relayq.Error as error:
    print(f"Running on the CPU, because {error}")
    target, float_model = "cpu", relayq.build(mod, params)

# 3. Write a calibration generator. It yields batches, prepared as they will be in use, and is
# read once. Ours cuts random crops from photographs that scikit-image ships; yours should draw
# on your own data.


def crops(photos, count, seed):
    rng = np.random.default_rng(seed)
    for photo in photos:
        height, width, _ = photo.shape
        batch = []
        for side in (rng.uniform(0.6, 1, count) * min(height, width)).astype(int):
            top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
            crop = Image.fromarray(photo[top : top + side, left : left + side]).resize((224, 224))
            batch.append((np.asarray(crop) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
        yield np.float32(batch).transpose(0, 3, 1, 2)


def calibration():
    photos = skimage.data.astronaut(), skimage.data.rocket(), skimage.data.immunohistochemistry()
    for batch in crops(photos, count=4, seed=0):
        yield {"data": batch}


# 4. Quantize. There are two choices to make.
#
# Where do the scales of activations come from? A data-aware mode measures each tensor on the
# calibration data. "global_scale" needs no data: it assumes that every tensor lies within one
# range, and so clips some and wastes most codes of others.
#
# May a scale be any number? With "max" it fits the tensor exactly. "power2" rounds it up to a
# power of two, which wastes up to a bit, but turns every rescale into a shift. That matters on
# hardware with no fast multiplier; on a GPU it gains next to nothing.

recipes = {
    "data-aware, max": {},  # the default
    "data-aware, power2": {"weight_scale": "power2"},
    "global scale, max": {"calibrate_mode": "global_scale", "global_scale": 8.0},
    "global scale, power2": {"calibrate_mode": "global_scale", "weight_scale": "power2"},
}
models = {"float": float_model}
for name, options in recipes.items():
    dataset = None if "calibrate_mode" in options else calibration()
    # relayq warns when a recipe damages a model. Here that is the point, and the table shows it.
    with warnings.catch_warnings(action="ignore", category=relayq.AccuracyWarning):
        qmod = relayq.quantize(mod, params, dataset, **options)
    models[name] = relayq.build(qmod, target=target)

# 5. Run inference. A model takes NumPy arrays, and on a GPU also CuPy and PyTorch device arrays,
# which it reads where they lie. The first call at a size records a CUDA graph; the rest replay it.
#
# We have no labelled images, so accuracy here is faithfulness to the float model: how often the
# top class is the same, and the ratio of signal to noise in the logits.

photos = skimage.data.chelsea(), skimage.data.coffee(), skimage.data.stereo_motorcycle()[0]
images = np.concatenate(list(crops(photos, count=8, seed=1)))
expected = float_model(images)
print(
    f"\nThe float model sees ImageNet class {expected[:8].mean(0).argmax()} in the cat's picture."
)
print(
    f"Accuracy is against it, on {len(images)} crops of 3 photographs that calibration never saw."
)
print(
    f"\n{'on ' + target:22}{'same top-1, %':>15}{'SQNR, dB':>10}{'ms, batch 1':>13}{'batch 24':>10}"
)
for name, model in models.items():
    logits = model(images)
    agreement = 100 * np.mean(logits.argmax(1) == expected.argmax(1))
    with np.errstate(divide="ignore"):
        sqnr = 10 * np.log10(np.sum(expected**2) / np.sum((logits - expected) ** 2))
    one, many = (
        1e3 * min(timeit.repeat(functools.partial(model, batch), number=1, repeat=3))
        for batch in (images[:1], images)
    )
    print(f"{name:22}{agreement:15.1f}{sqnr:10.1f}{one:13.2f}{many:10.1f}")

# docs/guides/cuda.md says what runs on the GPU, and what has and has not been verified.
