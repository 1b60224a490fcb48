"""Finding NVIDIA's compiler, and using it beside any NumPy."""

import os

import pytest

from relayq import Error
from relayq.backend.cuda import compiler, toolkit
from support.project import run_python

needs_the_extra = pytest.mark.skipif(not compiler.is_installed(), reason="needs the cuda extra")
COMPILE_WITHOUT_ROW_STACK = """
import numpy
vars(numpy).pop("row_stack", None)
from relayq.backend.cuda import compiler
from relayq.kernels.cuda.movement import CopyCode
print([".entry" in compiler._compile(CopyCode.of(size), compiler.HOPPER) for size in (4, 8)])
print("row_stack" in vars(numpy))
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A toolkit that is no package, and that nothing points to yet."""
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolkit, "_USUAL_HOMES", ())
    monkeypatch.setattr(toolkit, "_version", lambda package: None)
    (tmp_path / "cuda/nvvm").mkdir(parents=True)
    (tmp_path / "cuda/bin").mkdir()
    (tmp_path / "cuda/bin/nvcc").touch(0o755)
    return (tmp_path / "cuda").resolve()


def test_a_toolkit_is_found_by_its_compiler(installed, monkeypatch):
    assert toolkit.home() is None
    monkeypatch.setenv("PATH", str(installed / "bin"))
    assert toolkit.home() == installed


def test_the_usual_place_counts_if_the_compiler_is_only_a_wrapper(installed, monkeypatch):
    (wrappers := installed.parent / "bin").mkdir()
    (wrappers / "nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(wrappers))
    monkeypatch.setattr(toolkit, "_USUAL_HOMES", (str(installed),))
    assert toolkit.home() == installed


def test_the_users_choice_comes_first_and_is_in_the_caches_key(installed, monkeypatch):
    monkeypatch.setenv("PATH", str(installed / "bin"))
    monkeypatch.setenv("CUDA_HOME", chosen := str(installed.parent / "other"))
    assert chosen in toolkit.versions()


@needs_the_extra
def test_numba_cuda_is_shown_the_toolkit_only_while_it_compiles(installed, monkeypatch):
    monkeypatch.setenv("PATH", str(installed / "bin"))
    with toolkit.prepared():
        assert os.environ["CUDA_HOME"] == str(installed)
    assert "CUDA_HOME" not in os.environ


@needs_the_extra
def test_a_missing_library_is_an_error_that_says_what_to_do():
    pathfinder = pytest.importorskip("cuda.pathfinder")
    with pytest.raises(Error, match=r"libnvvm.*set CUDA_HOME"), toolkit.prepared():
        raise pathfinder.DynamicLibNotFoundError("no libnvvm\nand a long list of places")


@needs_the_extra
def test_kernels_compile_beside_a_numpy_without_row_stack():
    assert run_python("-c", COMPILE_WITHOUT_ROW_STACK) == "[True, True]\nFalse\n"
