"""Who may import what."""

import ast
import graphlib
import re
import sys
import tomllib
from importlib.util import resolve_name

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import relayq
from support import REPOSITORY
from support.project import run_python, source_files

# From the bottom up. A part imports itself and lower rows; all else in `relayq/` is the top row.
ROWS = [
    {"errors"},
    {"host"},
    {"ir"},
    {"runtime"},
    {"ops"},
    {"kernels"},
    {"passes"},
    {"backend"},
    {"tuning"},
    {"report"},
    {"frontend", "export", "storage", "data"},
]
ROW_OF = {part: height for height, row in enumerate(ROWS) for part in row}
# `str(module)` needs the printer, which must know a function when it meets one in an attribute.
ALLOWED_CYCLE = ("relayq.ir.function", "relayq.ir.printer")
# Where the packages of each extra may be imported.
EXTRAS = {
    "torch": ("relayq.frontend.pytorch", "relayq.frontend.transformers"),
    "transformers": "relayq.frontend.transformers",
    "tokenizers": "relayq.language",
    "jinja2": "relayq.language",
    "onnxscript": "relayq.frontend.pytorch",
    "onnx_ir": "relayq.frontend.pytorch",
    "sympy": "relayq.frontend.pytorch",  # PyTorch brings it, and writes its sizes in it
    "tflite": "relayq.frontend.tflite",
    "mxnet": "relayq.frontend.mxnet",
    "cuda": "relayq.backend.cuda",
}
# Of each capped package: the documented names that any module may import, and the one module that
# may use more. The first entry that fits a name counts.
CAPPED = {
    "numba.cuda.simulator": ((), "relayq.kernels.common.numba_internals"),
    "numba.cuda": (("compile_ptx",), "relayq.kernels.cuda.native"),
    "numba": (("types", "extending.intrinsic"), "relayq.kernels.common.numba_internals"),
    "llvmlite": (("", "ir", "binding"), None),
}
TOP = "the public interface"


def part_of(name):
    part = [*name.split("."), ""][1]
    return part if part in ROW_OF else TOP


def may_import(importer, imported):
    ours, theirs = part_of(importer), part_of(imported)
    return ours == theirs or ROW_OF.get(theirs, len(ROWS)) < ROW_OF.get(ours, len(ROWS))


def imported_names(source, package):
    """Absolute names, from imports anywhere in the file: in functions and for types too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return [
        (f"{package}.{path.stem}", name)
        for path, package in source_files().items()
        for name in imported_names(path.read_text(encoding="utf-8"), package)
    ]


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("from relayq import ops", True),
        ("from ..ir import Node", True),
        ("from . import base", True),
        ("import relayq", False),
        ("from relayq import build", False),
        ("from .. import backend", False),
        ("def late():\n    import relayq.frontend.onnx", False),
    ],
)
def test_the_layering_check_sees_every_spelling(statement, allowed):
    [name] = imported_names(statement, "relayq.passes")
    assert may_import("relayq.passes.example", name) == allowed


def test_a_row_imports_only_from_rows_below(imports):
    internal = [(module, name) for module, name in imports if name.split(".")[0] == "relayq"]
    assert internal
    assert [pair for pair in internal if not may_import(*pair)] == []


def import_graph(sources):
    """By module, the others that it imports when it runs: in its functions, but not for types."""
    graph = {name.removesuffix(".__init__"): set() for name in sources}
    for name, source in sources.items():
        running = re.sub(r"(?m)^(if (\w+\.)?TYPE_CHECKING:)\n(( .*)?\n)+", r"\1 pass\n", source)
        for imported in imported_names(running, name.rpartition(".")[0]):
            module = imported if imported in graph else imported.rpartition(".")[0]
            graph[name.removesuffix(".__init__")] |= {module} & graph.keys()
    return graph


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("from p import a", {"p.a"}),
        ("from . import name", {"p"}),
        ("def late():\n    from p.a import name", {"p.a"}),
        ("if TYPE_CHECKING:\n    import p.a\n\nimport p, os", {"p"}),
    ],
)
def test_the_check_of_cycles_sees_every_spelling(source, imported):
    assert import_graph({"p.__init__": "", "p.a": "", "p.b": source})["p.b"] == imported


def test_no_files_import_each_other():
    files = source_files().items()
    graph = import_graph({f"{package}.{p.stem}": p.read_text("utf-8") for p, package in files})
    graph[ALLOWED_CYCLE[0]].remove(ALLOWED_CYCLE[1])
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the cycle


def test_the_files_at_the_top_are_public_modules():
    top = {path.stem for path, package in source_files().items() if package == "relayq"}
    assert top - set(relayq.__all__) == {"__init__", "__main__"}


def test_the_product_imports_only_its_declared_dependencies(imports):
    """So never ONNX Runtime or OpenVINO, nor `passes` by its folder's name."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"]}
    assert not declared & {"onnxruntime", "openvino", "nncf", "torch"}
    brought_by_onnx = {"google", "ml_dtypes"}
    allowed = {"relayq", "PIL", "yaml", *declared, *brought_by_onnx, *sys.stdlib_module_names}
    packages = [(module, name.split(".")[0]) for module, name in imports]
    others = [(module, package) for module, package in packages if package not in allowed]
    assert [(m, p) for m, p in others if p not in EXTRAS or not m.startswith(EXTRAS[p])] == []


def private_uses(source, package):
    """For each use of a capped package's private part, the module that may hold it."""
    homes = []
    for name in imported_names(source, package):
        if capped := next((c for c in CAPPED if f"{name}.".startswith(f"{c}.")), None):
            documented, home = CAPPED[capped]
            homes.append(home)
            if name[len(capped) + 1 :] not in documented:
                yield name, home
    for node in ast.walk(ast.parse(source)) if homes else ():
        is_private = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
        if is_private and not re.fullmatch(r"(self|m)\.\w+", ast.unparse(node)):
            yield ast.unparse(node), homes[0]


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("from numba import types\nimport llvmlite.binding\nself._own", 0),
        ("def late():\n    from numba.core import ir", 1),
        ("import numba", 1),
        ("from numba.cuda.cudadrv import nvvm", 1),
        ("from llvmlite.binding import ffi", 1),
        ("import llvmlite.binding as llvm\nllvm.parse_assembly('')._ptr", 1),
    ],
)
def test_the_check_of_private_parts_sees_every_spelling(source, count):
    assert len(list(private_uses(source, "relayq"))) == count


def test_a_packages_private_parts_are_used_in_one_module():
    uses = [
        (f"{package}.{path.stem}", *use)
        for path, package in source_files().items()
        for use in private_uses(path.read_text(encoding="utf-8"), package)
    ]
    assert uses
    assert [(module, name) for module, name, home in uses if module != home] == []


@pytest.mark.parametrize("name", ["numba", "llvmlite", "numba-cuda"])
def test_such_a_package_is_capped_below_its_next_release(name):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["cuda"])
    [allowed] = (requirement.specifier for requirement in listed if requirement.name == name)
    [tested] = (Version(bound.version) for bound in allowed if bound.operator == ">=")
    assert f"{tested.major}.{tested.minor + 1}" not in allowed


def test_importing_relayq_loads_nothing_heavy():
    loaded = set(run_python("-c", "import sys, relayq; print(*sys.modules)").split())
    assert "relayq" in loaded
    assert not loaded & {"numba", "onnx", "torch", "mxnet", "cuda"}
