"""What a process loads in order to run a saved model."""

import relayq
from relayq.host.system import IS_LINUX_ON_X86
from support.files import digits_data, quantized_digits
from support.onnx_models import parse_onnx
from support.project import run_python

JOB = """
import sys, numpy, relayq
mod = relayq.load(sys.argv[1])
model = relayq.build(relayq.parse(str(mod)) if sys.argv[2:] else mod)
print(model(numpy.load("tutorials/digits/data.npz")["images"][:3]).argmax(1)[0], *sys.modules)
"""
NEVER = {"numba", "onnx", "PIL", "yaml", "tqdm", "relayq.export", "relayq.api.quantization"}
COMPILER = {
    "llvmlite.ir",
    "relayq.backend.planner",
    "relayq.kernels.cpu.catalog",
    "relayq.kernels.cpu.isa",
    "relayq.passes.lowering",
    "relayq.passes.quantization.config",
    "relayq.passes.simplification",
}


def loaded_by_second_start(folder, *options):
    relayq.save(quantized_digits(), folder / "digits.rq")
    run_python("-c", JOB, folder / "digits.rq")
    digit, *loaded = run_python("-c", JOB, folder / "digits.rq", *options).split()
    assert int(digit) == digits_data()["labels"][0]
    assert ("llvmlite.binding" not in loaded) == IS_LINUX_ON_X86
    return set(loaded)


def test_a_file_that_was_built_before_needs_no_part_of_the_compiler(tmp_path):
    assert not loaded_by_second_start(tmp_path) & (NEVER | COMPILER)


def test_with_its_kernels_in_the_cache_any_module_needs_neither_numba_nor_the_quantizer(tmp_path):
    loaded = loaded_by_second_start(tmp_path, "as text")
    assert not loaded & NEVER
    assert "relayq.backend.planner" in loaded


def test_the_first_call_does_not_wait_for_the_fallback_to_load(tmp_path):
    model = parse_onnx("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }")
    relayq.save(relayq.frontend.from_onnx(model)[0], tmp_path / "noise.rq")
    job = "import sys, relayq; relayq.build(relayq.load(sys.argv[1])); print(*sys.modules)"
    assert "onnx.reference" in run_python("-c", job, tmp_path / "noise.rq").split()


def test_a_file_may_hold_operators_that_only_the_compiler_makes(tmp_path):
    mod = relayq.parse("def @main(%x: float32[3]) { return exp(nn.relu(%x)) }")
    relayq.save(relayq.transform.FuseOps()(mod), tmp_path / "fused.rq")
    job = "import sys, relayq; print(relayq.load(sys.argv[1]).main.body.op)"
    assert run_python("-c", job, tmp_path / "fused.rq").strip() == "fused"
