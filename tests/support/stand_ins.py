"""What the manual's pages take for granted: tools, and small models in place of large ones."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.onnx_models import parse_onnx

_TORCH = ("torch", "onnxscript")


class Needs(NamedTuple):
    setup: str = ""
    packages: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    shared: tuple[tuple[str, str], ...] = ()  # a file of `../shared`, and the page's name for it
    environment: dict[str, str] | None = None
    is_slow: bool = False
    # How far a number in the shown output may be off, since scales differ a little between
    # processors. None where the page shows a real model's output, and the test has a stand-in.
    tolerance: float | None = 0.1


NEEDS = {
    "bundles": Needs(
        'image.tofile("image.raw")',
        programs=("make", "cc", "aarch64-linux-gnu-gcc", "qemu-aarch64"),
        is_slow=True,
    ),
    "c": Needs(programs=("cc",), is_slow=True),
    "chat": Needs(
        # A folder of this name stands in for the hub's.
        "import support.language as s; s.save_tiny_llama('HuggingFaceTB/SmolLM2-135M-Instruct')",
        packages=(*_TORCH, "transformers"),
        is_slow=True,
        tolerance=None,
    ),
    "cli": Needs(programs=("dot",)),
    "contributing": Needs(is_slow=True),
    "cuda": Needs(environment={"NUMBA_ENABLE_CUDASIM": "1"}, is_slow=True),
    "data": Needs("stand_ins.write_models()", is_slow=True),
    "detector": Needs("stand_ins.write_models()", is_slow=True, tolerance=None),
    "encoder": Needs(
        "stand_ins.write_encoder()",
        packages=(*_TORCH, "transformers"),
        is_slow=True,
        tolerance=None,
    ),
    "how-it-works": Needs(tolerance=0),
    "microcontroller": Needs(programs=("arm-none-eabi-gcc", "qemu-system-arm"), is_slow=True),
    "mxnet": Needs(
        """
import mxnet
untrained = mxnet.gluon.model_zoo.vision.resnet18_v1()
untrained.initialize()
batches = [np.random.default_rng(n).random((1, 3, 224, 224), np.float32) for n in range(2)]
untrained(mxnet.nd.array(batches[0]))
untrained.save_parameters("resnet18_v1.params")
""",
        packages=("mxnet.gluon",),
        is_slow=True,
    ),
    "onnx-runtime": Needs("import benchmarks", packages=("onnxruntime",)),
    "operators": Needs("stand_ins.write_models(); chunks = np.ones((2, 5, 1, 4))"),
    "own-model": Needs(packages=_TORCH, is_slow=True),
    "pytorch": Needs(
        """
import torch, transformers
sizes = {"vocab_size": 9, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
tokenizer = transformers.BertTokenizer()
block = torch.nn.Sequential()
block.conv1, block.conv2 = torch.nn.Conv2d(3, 4, 3, 4), torch.nn.Conv2d(4, 4, 3)
net = torch.nn.Sequential()
net.layer1 = torch.nn.Sequential(block)
images = torch.randn(4, 3, 224, 224)
data_loader = torch.utils.data.DataLoader([(x, 0) for x in images])
""",
        packages=(*_TORCH, "transformers"),
        is_slow=True,
    ),
    "streaming": Needs(
        shared=(
            ("models/onnx/silero_vad_16k_sequence.onnx", "silero_vad_16k_sequence.onnx"),
            ("data/samples/speech_16k.npy", "speech.npy"),
        ),
        is_slow=True,
    ),
}

# Each graph, and the shapes of its weights `a` and `b`.
_MODELS = {
    "bert": (
        """(int64[n, t] input_ids, int64[n, t] attention_mask) => (y) {
        ids = Mul(input_ids, attention_mask) words = Gather(a, ids) y = MatMul(words, b) }""",
        [(9, 8), (8, 2)],
    ),
    "resnet18": (
        "(float[n, 3, 224, 224] x) => (y) { y = Conv<strides = [8, 8]>(x, a) }",
        [(4, 3, 8, 8)],
    ),
    "gru": (
        "(float[t, 1, 4] x) => (y) { [gru] y = GRU<hidden_size = 128>(x, a, b) }",
        [(1, 384, 4), (1, 384, 128)],
    ),
    "yolox_nano": (
        """(float[1, 3, 416, 416] images) => (output) {
        cells = Conv<strides = [208, 208]>(images, a) flat = Flatten(cells)
        row = MatMul(flat, b) small = Sigmoid(row)
        shape = Constant<value_ints = [1, 3549, 85]>() output = Expand(small, shape) }""",
        [(4, 3, 1, 1), (16, 85)],
    ),
}


def write_models():
    """Tiny models with the interfaces of those that pages name, and data for them."""
    rng = np.random.default_rng(0)
    for name, (graph, shapes) in _MODELS.items():
        weights = zip("ab", (rng.random(shape, np.float32) for shape in shapes), strict=False)
        model = parse_onnx(f"g {graph}", **dict(weights))
        Path(f"{name}.onnx").write_bytes(model.SerializeToString())
    np.save("ids.npy", rng.integers(0, 9, (4, 6)))
    np.save("masks.npy", np.ones((4, 6), np.int64))
    shutil.copytree("images", "photos")
    shutil.copy("images/0.png", "astronaut.png")


def write_encoder():
    """A folder of the hub's name, with a classifier of one small layer."""
    import transformers  # noqa: PLC0415 - an extra

    folder, words = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ["a", "dull", "film"],
    )
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.set_seed(0)
    sizes = {"n_layers": 1, "n_heads": 2, "dim": 16, "hidden_dim": 32}
    config = transformers.DistilBertConfig(vocab_size=len(tokens), **sizes)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)
    Path("sentences.txt").write_text("a film\ndull\na dull film\nfilm\n")
