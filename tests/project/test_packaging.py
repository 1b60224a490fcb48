"""What a user installs is whole."""

import re
import shutil
import site
import sys
import tomllib
import zipfile

import pytest

from support import REPOSITORY
from support.project import PACKAGE_FOLDERS, assert_quickstart_succeeded, run, source_files

LEFTOVERS = (".*", "__pycache__", "*.egg-info", "build", "dist")
LIST_INSTALLED_FILES = """
import pathlib, relayq
home = pathlib.Path(relayq.__file__).parent
print(home, *(path.relative_to(home.parent).as_posix() for path in home.rglob("*")), sep="\\n")
"""
IMPORT_EDITABLE = """
import pathlib, site, sys
site.addsitedir("site")
sys.path += sys.argv[1:]
import relayq.kernels.cpu as cpu, relayq.kernels.cuda as cuda, relayq.passes.lowering as lowering
print(*(pathlib.Path(package.__file__).parents[2].name for package in (cpu, cuda, lowering)))
"""


def test_the_list_of_packages_is_complete():
    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    assert settings["tool"]["setuptools"]["packages"] == sorted({*source_files().values()})


def test_the_kernels_folder_does_not_shadow_the_package_of_that_name():
    assert not list(REPOSITORY.glob("kernels/*.py"))


@pytest.fixture(params=["as text", "absent"])
def clone_without_links(request, tmp_path):
    """Git for Windows writes a link as a file that holds its target. Some archives drop it."""
    clone = tmp_path / "clone"
    for name in PACKAGE_FOLDERS:
        ignore = shutil.ignore_patterns(*LEFTOVERS)
        shutil.copytree(REPOSITORY / name, clone / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, clone)
    for link in [path for path in clone.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        if request.param == "as text":
            link.write_text(target.as_posix())
    return clone


def pip(clone, *arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", cwd=clone, PYTHONPATH="")


def installed_sources():
    return {f"{package.replace('.', '/')}/{path.name}" for path, package in source_files().items()}


@pytest.mark.slow
def test_an_editable_install_needs_no_links(clone_without_links, tmp_path):
    pip(clone_without_links, "install", "--editable", ".", "--target", tmp_path / "site")
    # With `-S`, no other install of relayq can supply what this one lacks.
    command = sys.executable, "-S", "-c", IMPORT_EDITABLE, *site.getsitepackages()
    printed = run(*command, cwd=tmp_path, PYTHONPATH="")
    assert printed.split() == ["clone"] * 3


@pytest.mark.slow
def test_a_wheel_needs_no_links(clone_without_links):
    pip(clone_without_links, "wheel", ".")
    with zipfile.ZipFile(next(clone_without_links.glob("*.whl"))) as archive:
        names = archive.namelist()
    others = {name for name in names if not re.search(r"\.dist-info/|/templates/", name)}
    assert others == {*installed_sources(), "relayq/py.typed"}


def wheel(checkout):
    """`build` makes the sdist and then the wheel from it, so this tries both."""
    run(sys.executable, "-m", "build", cwd=checkout, PYTHONPATH="")
    [path] = checkout.glob("dist/*.whl")
    return path


def git_url(checkout):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    run("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "Copy", cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("distribute", [wheel, git_url])
def test_an_install_outside_the_checkout_quantizes_and_runs_a_model(distribute, tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "home"
    shutil.copytree(REPOSITORY, checkout, symlinks=True, ignore=shutil.ignore_patterns(*LEFTOVERS))
    shutil.copytree(REPOSITORY / "tutorials", home)
    run(sys.executable, "-m", "venv", tmp_path / "venv")

    def python(*arguments):
        program = tmp_path / "venv/bin/python"
        return run(program, *arguments, cwd=home, PYTHONPATH="", RELAYQ_CACHE_DIR=home / "cache")

    python("-m", "pip", "install", distribute(checkout))
    shutil.rmtree(checkout)

    location, *installed = python("-c", LIST_INSTALLED_FILES).splitlines()
    assert location.startswith(str(tmp_path / "venv"))
    assert {*installed_sources(), "relayq/py.typed"} - set(installed) == set()
    assert_quickstart_succeeded(python("quickstart.py"))
