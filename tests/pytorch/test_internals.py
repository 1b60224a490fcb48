"""The private parts of PyTorch and onnxscript are used in one module, and their versions capped."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support.project import REPOSITORY

FRONT_END = REPOSITORY / "relayq/frontend/pytorch"
# Beside names with an underscore: the attributes that lead to a size's inner workings.
PRIVATE = re.compile(r"\._[a-zA-Z]|\.node\.(expr|shape_env)|\.py_kernels")


def private_uses(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(re.sub(r"\bself\.", "", ast.unparse(node)))
    return [name for name in names if PRIVATE.search(name)]


@pytest.mark.parametrize(
    "source",
    ["import torch._C", "from torch.utils import _pytree", "op._schema", "size.node.expr"],
)
def test_the_check_sees_every_spelling(source):
    assert private_uses(source)


def test_private_parts_are_used_in_one_module():
    users = [p.name for p in FRONT_END.glob("*.py") if private_uses(p.read_text(encoding="utf-8"))]
    assert users == ["internals.py"]


@pytest.mark.parametrize("name", ["torch", "onnxscript"])
def test_every_extra_stays_below_the_next_release(name):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = [Requirement(r) for extra in project["optional-dependencies"].values() for r in extra]
    ranges = [requirement.specifier for requirement in listed if requirement.name == name]
    [tested] = {Version(b.version) for allowed in ranges for b in allowed if b.operator == ">="}
    assert not any(f"{tested.major}.{tested.minor + 1}" in allowed for allowed in ranges)
