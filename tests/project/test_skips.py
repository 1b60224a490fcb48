"""In CI, only a test that could not run there is skipped."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import REPOSITORY

TESTS = """
import pytest
from support import shared_path
from support.bundles import require_tools

def test_data(): shared_path("absent")
def test_tool(): require_tools("absent-tool")
def test_package(): pytest.importorskip("absent_package")
@pytest.mark.skipif(True, reason="it is for another system")
def test_platform(): pass
"""


@pytest.mark.parametrize(
    ("environment", "failing"),
    [
        ({"CI": ""}, set()),
        ({"CI": "true"}, {"data", "tool"}),
        ({"CI": "true", "MAY_LACK": "mxnet"}, {"data", "tool", "package"}),
    ],
)
def test_what_is_missing_fails_in_ci(tmp_path, environment, failing):
    shutil.copy(REPOSITORY / "tests/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(TESTS)
    inherited = {key: value for key, value in os.environ.items() if key != "MAY_LACK"}
    path = os.pathsep.join(map(str, [REPOSITORY, REPOSITORY / "tests"]))
    environment = inherited | environment | {"PYTHONPATH": path, "SKIPPED_TESTS": "skipped"}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert set(re.findall(r"FAILED test_it.py::test_(\w+)", done.stdout)) == failing
    assert done.returncode == bool(failing)
    skipped = re.findall(r"::test_(\w+)", (tmp_path / "skipped").read_text())
    assert set(skipped) == {"data", "tool", "package", "platform"} - failing
