"""What a process loads in order to run a saved model."""

import relayq
from relayq.runtime.system import IS_LINUX_ON_X86
from support.files import digits_data, quantized_digits
from support.onnx_models import parse_onnx
from support.project import run_python

JOB = """
import sys, numpy, relayq
model = relayq.build(relayq.load(sys.argv[1]))
print(model(numpy.load("tutorials/digits/data.npz")["images"][:1]).argmax(), *sys.modules)
"""


def test_with_a_warm_cache_neither_compiler_nor_quantizer_is_loaded(tmp_path):
    relayq.save(quantized_digits(), tmp_path / "digits.rq")
    relayq.build(relayq.load(tmp_path / "digits.rq"))
    digit, *loaded = run_python("-c", JOB, tmp_path / "digits.rq").split()
    assert int(digit) == digits_data()["labels"][0]
    unwanted = {"numba", "onnx", "PIL", "yaml", "tqdm", "relayq.export", "relayq.quantization"}
    assert unwanted.isdisjoint(loaded)
    assert ("llvmlite.binding" not in loaded) == IS_LINUX_ON_X86


def test_the_first_call_does_not_wait_for_the_fallback_to_load(tmp_path):
    model = parse_onnx("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    relayq.save(relayq.frontend.from_onnx(model)[0], tmp_path / "noise.rq")
    job = "import sys, relayq; relayq.build(relayq.load(sys.argv[1])); print(*sys.modules)"
    assert "onnx.reference" in run_python("-c", job, tmp_path / "noise.rq").split()
