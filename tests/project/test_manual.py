"""The manual's examples run, its links lead somewhere, and it lists all that is public."""

import importlib
import os
import re
import shutil
import sys

import pytest

import relayq
from support import REPOSITORY, manual
from support.files import quantized_digits
from support.project import assert_quickstart_succeeded, run, run_python, source_files

README = REPOSITORY / "README.md"


def needs_of(page):
    return manual.NEEDS.get(page.name, manual.Needs())


def run_examples(page, folder):
    manual.write_given_files(folder)
    path = os.pathsep.join(map(str, [REPOSITORY, REPOSITORY / "tests"]))
    environment = {"PYTHONPATH": path, **(needs_of(page).environment or {})}
    return run(sys.executable, "-c", manual.program(page), cwd=folder, **environment)


def test_the_quickstart_keeps_the_accuracy_in_a_quarter_of_the_size():
    assert_quickstart_succeeded(run_python("tutorials/quickstart.py"))


def test_the_example_in_the_readme_keeps_the_accuracy(tmp_path):
    [accuracy] = re.findall(r"accuracy: (\S+)", run_examples(README, tmp_path))
    assert float(accuracy) > 0.98


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * needs_of(page).is_slow)
        for page in manual.PAGES
        if page != README and manual.examples(page)
    ],
)
def test_the_examples_of_a_page_run(page, tmp_path):
    for package in needs_of(page).packages:
        pytest.importorskip(package)
    if missing := [name for name in needs_of(page).programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    run_examples(page, tmp_path)


@pytest.mark.parametrize(
    ("language", "wrong"), [("python", "relayq.bild(qmod)"), ("sh", "relayq inspect absent.rq")]
)
def test_a_wrong_example_is_found(tmp_path, language, wrong):
    (page := tmp_path / "page.md").write_text(f"- Try:\n  ```{language}\n  {wrong}\n  ```\n")
    with pytest.raises(AssertionError, match=r"no attribute 'bild'|cannot read .*absent\.rq"):
        run_examples(page, tmp_path)


def test_no_block_is_in_a_language_that_would_escape():
    found = {language for page in manual.PAGES for language, _ in manual.blocks(page)}
    assert found - set(manual.LANGUAGES) == set()


def test_the_example_of_the_text_form_parses():
    blocks = dict(manual.blocks(REPOSITORY / "docs/ir.md"))
    assert relayq.parse(blocks["text"]).main.output_names == ("score",)


def links_in(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        yield (page.parent / file).resolve() if file else page, anchor


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    links = [(page.name, *link) for page in manual.PAGES for link in links_in(page)]
    assert [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors_in(link[1])] == []


def test_the_readme_leads_to_every_page():
    assert {*manual.PAGES} - {README, *(file for file, _ in links_in(README))} == set()


def test_the_public_names_are_those_that_the_manual_lists():
    _, section = (REPOSITORY / "docs/api.md").read_text("utf-8").split("## What is public")
    listed = {"relayq": set()}
    for module, names in re.findall(r"(?m)^\| `(relayq[\w.]*)` \| (.*) \|$", section):
        listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
        listed["relayq"].update(module.split(".")[1:])
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert set(module.__all__) == names
        assert [name for name in names if not hasattr(module, name)] == []
    assert {name for name in dir(relayq) if not name.startswith("_")} == listed["relayq"]


def test_a_model_has_no_other_public_members():
    model = relayq.build(quantized_digits(), target="reference")
    public = [name for name in dir(model) if not name.startswith("_")]
    assert public == ["inputs", "outputs", "profile", "run", "stream"]


def test_every_variable_of_the_environment_is_listed():
    pattern = r"\bRELAYQ_[A-Z_]+\b"
    read = set(re.findall(pattern, "".join(path.read_text("utf-8") for path in source_files())))
    assert read == set(re.findall(pattern, (REPOSITORY / "docs/options.md").read_text("utf-8")))
