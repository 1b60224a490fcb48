"""The manual's examples print what it shows, its links work, and it lists all that is public."""

import importlib
import inspect
import re
import shutil

import pytest

import relayq
from relayq.kernels.cpu.isa import INSTRUCTION_SETS
from support import REPOSITORY, manual, shared_path
from support.files import quantized_digits
from support.project import assert_quickstart_succeeded, run_python, source_files

README = REPOSITORY / "README.md"


def check_examples(page, folder):
    needs = manual.needs_of(page)
    for package in needs.packages:
        pytest.importorskip(package)
    if missing := [name for name in needs.programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    for path, name in needs.shared:
        shutil.copy(shared_path(path), folder / name)
    outputs = manual.run_examples(page, folder)
    for example, printed in zip(manual.examples(page), outputs, strict=True):
        if example.shown is not None and needs.tolerance is not None:
            assert manual.agrees(example.shown, printed, needs.tolerance), f"it prints\n{printed}"
    return outputs


def test_the_quickstart_keeps_the_accuracy_in_a_quarter_of_the_size():
    assert_quickstart_succeeded(run_python("tutorials/quickstart.py"))


def test_the_example_in_the_readme_keeps_the_accuracy(tmp_path):
    [accuracy] = re.findall(r"accuracy: (\S+)", check_examples(README, tmp_path)[0])
    assert float(accuracy) > 0.98


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * manual.needs_of(page).is_slow)
        for page in manual.PAGES
        if page != README and manual.examples(page)
    ],
)
def test_the_examples_of_a_page_print_what_it_shows(page, tmp_path):
    check_examples(page, tmp_path)


@pytest.mark.parametrize(
    ("wrong", "found"),
    [
        ("python\nrelayq.bild(qmod)", "no attribute 'bild'"),
        ("sh\nrelayq inspect absent.rq", r"cannot read .*absent\.rq"),
        ("python\nprint(2)\n```\n\n```text\n3", "it prints"),
    ],
)
def test_a_wrong_example_is_found(tmp_path, wrong, found):
    (page := tmp_path / "page.md").write_text(f"Try:\n```{wrong}\n```\n")
    with pytest.raises(AssertionError, match=found):
        check_examples(page, tmp_path)


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        ("error  1,000 dB\nof int8", True),
        ("error 1,050 ... int8", True),
        ("error 1,200 dB of int8", False),
        ("error 1,000 dB", False),
        ("noise 1,000 dB of int8", False),
    ],
)
def test_shown_output_may_leave_out_text_and_differ_a_little(shown, agrees):
    assert manual.agrees(shown, "error 1,000 dB of int8\n", 0.1) == agrees


def test_no_block_is_in_a_language_that_would_escape():
    found = {language for page in manual.PAGES for language, *_ in manual.blocks(page)}
    assert found - set(manual.LANGUAGES) == set()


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


def test_the_docstring_of_qconfig_has_every_option():
    described = re.findall(r"(?m)^ {4}(\w+): ", inspect.getdoc(relayq.qconfig))
    assert sorted(described) == sorted(vars(relayq.current_qconfig()))


def test_a_model_has_no_other_public_members():
    model = relayq.build(quantized_digits(), target="reference")
    public = [name for name in dir(model) if not name.startswith("_")]
    assert public == ["inputs", "outputs", "profile", "run", "stream"]


def test_every_variable_of_the_environment_is_listed():
    pattern = r"\bRELAYQ_[A-Z_]+\b"
    read = set(re.findall(pattern, "".join(path.read_text("utf-8") for path in source_files())))
    assert read == set(re.findall(pattern, (REPOSITORY / "docs/runtime.md").read_text("utf-8")))


def test_every_instruction_set_is_listed_in_order():
    listed = re.findall(r'`"cpu:([\w-]+)"`', (REPOSITORY / "docs/runtime.md").read_text("utf-8"))
    assert listed == [isa.name for isa in INSTRUCTION_SETS]
