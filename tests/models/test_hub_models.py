"""A speech encoder and a detector that were not the ones the compiler was written on."""

import numpy as np
import pytest

import relayq
from benchmarks.scores import percent_in_int8
from support import run_onnxruntime, sqnr_db

pytestmark = pytest.mark.slow


def whisper_encoder(transformers):
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    time = np.arange(16000 * 30) / 16000
    sweeps = [np.sin(n * 900 * time + 40 * np.sin(n * time)) * np.sin(time * 9) for n in (1, 2, 3)]
    features = transformers.WhisperFeatureExtractor()(sweeps, sampling_rate=16000).input_features
    return model, ["last_hidden_state"], {0: "batch"}, [np.float32(x)[None] for x in features]


def detr(transformers):
    """Narrow, with random weights: the published checkpoint needs torchvision to load."""
    sizes = {"depths": [1] * 4, "hidden_sizes": [32, 64, 96, 128], "out_features": ["stage4"]}
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(**sizes),
        encoder_layers=2,
        decoder_layers=2,
        d_model=64,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
    )
    rng = np.random.default_rng(0)
    images = [rng.standard_normal((1, 3, 96 + 8 * n, 150 - n), np.float32) for n in range(9)]
    axes = {0: "batch", 2: "height", 3: "width"}
    return transformers.DetrForObjectDetection(config), ["logits", "pred_boxes"], axes, images


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("make", [whisper_encoder, detr])
def test_it_imports_quantizes_and_runs_on_kernels(make, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    model, outputs, axes, (x, *calibration) = make(transformers)

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            results = self.model(x)
            return tuple(results[name] for name in outputs)

    path, names = tmp_path / "model.onnx", {"input_names": ["x"], "output_names": outputs}
    example = (torch.from_numpy(x),)
    torch.onnx.export(
        Plain().eval(), example, path, dynamo=False, dynamic_axes={"x": axes}, **names
    )
    mod, params = relayq.frontend.from_onnx(path)
    # With so few samples, or random weights, the default goal would leave little in integers.
    precision = {"nn.dense": "int8", "Conv": "int8"}
    qmod = relayq.quantize(mod, params, calibration, precision=precision)
    assert percent_in_int8(relayq.layers(qmod)) > 50
    for built, least in ((relayq.build(mod, params), 70), (relayq.build(qmod), 22)):
        results = built.run({"x": x})
        for name, expected in run_onnxruntime(path, {"x": x}).items():
            assert sqnr_db(expected, results[name]) >= least
        assert "interpreter" not in {step.kernel for step in built.profile({"x": x}, 1).steps}
