"""The examples of a page of the manual as one program, and what they take for granted."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import relayq
from support import REPOSITORY
from support.files import DIGITS, digits_data, quantized_digits, write_picture
from support.onnx_models import parse_onnx

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
# The first three run. A block in any other language is a mistake, so that none escapes.
LANGUAGES = ("python", "sh", "c", "", "text", "ebnf", "yaml", "mermaid")

# CI runs these itself, or they need the network.
_NOT_RUN = re.compile(r"\b(pip|apt-get|venv|pytest|ruff|mypy)\b|\.ci/")
_GIVEN = """
import numpy as np
import relayq

mod, params = relayq.frontend.from_onnx("model.onnx")
qmod = relayq.load("model.rq")
model = relayq.build(qmod)
with np.load("tutorials/digits/data.npz") as digits:
    dataset, images, labels = digits["calibration"][:32], digits["images"][:8], digits["labels"][:8]
image = images[:1]
"""
_C_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "digits.h"
int main(void) {
    void *weights = aligned_alloc(DIGITS_ALIGNMENT, DIGITS_WEIGHTS_SIZE);
    void *workspace = aligned_alloc(DIGITS_ALIGNMENT, DIGITS_WORKSPACE_SIZE);
    float image[DIGITS_INPUT_IMAGE_ELEMENTS] = {0}, logits[DIGITS_OUTPUT_LOGITS_ELEMENTS];
    fread(weights, 1, DIGITS_WEIGHTS_SIZE, fopen("build/digits.weights.bin", "rb"));
    %s
    return status;
}
"""


class Needs(NamedTuple):
    setup: str = ""
    packages: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    environment: dict[str, str] | None = None
    is_slow: bool = False


NEEDS = {
    "bundles.md": Needs(
        'image.tofile("image.raw")',
        programs=("make", "cc", "aarch64-linux-gnu-gcc", "qemu-aarch64"),
        is_slow=True,
    ),
    "cli.md": Needs("import support.manual; support.manual.write_stand_ins()", is_slow=True),
    "cuda.md": Needs("images = image", environment={"NUMBA_ENABLE_CUDASIM": "1"}, is_slow=True),
    "contributing.md": Needs(is_slow=True),
    "files.md": Needs(programs=("dot",)),
    "language.md": Needs(
        # A folder of this name stands in for the hub's.
        "import support.language as s; s.save_tiny_llama('HuggingFaceTB/SmolLM2-135M-Instruct')",
        packages=("torch", "onnxscript", "transformers"),
        is_slow=True,
    ),
    "microcontrollers.md": Needs(programs=("arm-none-eabi-gcc", "qemu-system-arm"), is_slow=True),
    "mxnet.md": Needs(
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
    "operators.md": Needs(
        "import support.manual; support.manual.write_stand_ins(); chunks = np.ones((2, 5, 1, 4))"
    ),
    "profiles.md": Needs(
        """
import multiprocessing, distributed
from concurrent.futures import ProcessPoolExecutor
dask_client = distributed.Client(host="127.0.0.1", n_workers=1, dashboard_address=None)
""",
        packages=("distributed",),
        is_slow=True,
    ),
    "pytorch.md": Needs(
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
        packages=("torch", "onnxscript", "transformers"),
        is_slow=True,
    ),
    "streaming.md": Needs(
        "import support.manual; support.manual.write_stand_ins(); frames = np.load('frames.npy')",
        is_slow=True,
    ),
}


def blocks(page):
    """The language and the text of each fenced block."""
    fenced = re.findall(r"(?ms)^( *)```(\S*)\n(.*?)^ *```$", page.read_text(encoding="utf-8"))
    return [(language, re.sub(f"(?m)^{indent}", "", text)) for indent, language, text in fenced]


def examples(page):
    """Python statements that run the page's blocks, in order."""
    statements, c_code = [], []
    for language, text in blocks(page):
        if language == "python":
            statements.append(text)
        elif language == "sh" and (script := _runnable(text)):
            statements.append(f"run_shell({script!r})")
        elif language == "c":  # each goes on from those before it
            c_code.append(text)
            statements.append(f"run_c({''.join(c_code)!r})")
    return statements


def _runnable(script):
    lines = script.replace("\\\n", "").splitlines()
    kept = (line for line in lines if line.strip() and not _NOT_RUN.search(line))
    return "\n".join(re.sub(r"(python -m benchmarks[^#>|]*).*", r"\1 --help", x) for x in kept)


def program(page):
    """The README's stands alone."""
    given = [] if page.name == "README.md" else [_GIVEN, NEEDS.get(page.name, Needs()).setup]
    return "\n".join(["from support.manual import run_c, run_shell", *given, *examples(page)])


def write_given_files(folder):
    (folder / "tutorials").symlink_to(REPOSITORY / "tutorials")
    shutil.copy(DIGITS / "model.onnx", folder)
    relayq.save(quantized_digits(), folder / "model.rq")
    for index, picture in enumerate(digits_data()["images"][:16, 0]):
        write_picture(folder / "images" / f"{index}.png", np.rint(255 * picture).astype(np.uint8))


def write_stand_ins():
    """Tiny models with the interfaces of those that pages name, and data for them."""
    rng = np.random.default_rng(0)
    graphs = {
        "bert": """(int64[n, t] input_ids, int64[n, t] attention_mask) => (y) {
            ids = Mul(input_ids, attention_mask) words = Gather(a, ids) y = MatMul(words, b) }""",
        "resnet18": "(float[n, 3, 224, 224] x) => (y) { y = Conv<strides = [8, 8]>(x, a) }",
        "gru": """(float[t, 1, 4] x) => (y) {
            [gru] y = GRU<hidden_size = 128>(x, a, b) }""",
        "vad": """(float[1, 1, 4] x, float[1, 1, 2] h, float[1, 1, 2] c) => (y, hn, cn) {
            y, hn, cn = LSTM<hidden_size = 2>(x, a, b, , , h, c) }""",
    }
    shapes = {"bert": [(9, 8), (8, 2)], "resnet18": [(4, 3, 8, 8)]}
    shapes["gru"] = [(1, 384, 4), (1, 384, 128)]
    shapes["vad"] = [(1, 8, 4), (1, 8, 2)]
    for name, graph in graphs.items():
        weights = zip("ab", (rng.random(shape, np.float32) for shape in shapes[name]), strict=False)
        with open(f"{name}.onnx", "wb") as file:
            file.write(parse_onnx(f"g {graph}", **dict(weights)).SerializeToString())
    np.save("ids.npy", rng.integers(0, 9, (4, 6)))
    np.save("frames.npy", rng.standard_normal((40, 1, 1, 4), np.float32))
    np.save("masks.npy", np.ones((4, 6), np.int64))
    shutil.copytree("images", "photos")


def run_shell(script):
    commands = f'python() {{ "{sys.executable}" "$@"; }}; relayq() {{ python -m relayq "$@"; }}'
    subprocess.run(["bash", "-euo", "pipefail", "-c", f"{commands}\n{script}"], check=True)


def run_c(statements):
    objects = map(str, Path("build").glob("*.o"))
    headers = (f"-include{path}" for path in Path("build").glob("*.h"))
    command = ["cc", "-Ibuild", *headers, "-xc", "-", "-xnone", *objects, "-lm", "-pthread"]
    subprocess.run(command, input=_C_PROGRAM % statements, text=True, check=True)
    subprocess.run(["./a.out"], check=True)
