"""The examples of a page of the manual as one program, and the output that the page shows.

`python -m support.manual PAGE...`, with `tests` on the path, prints what the examples print now.
"""

import contextlib
import functools
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import relayq
from support import REPOSITORY
from support.files import DIGITS, digits_data, write_picture
from support.project import run
from support.stand_ins import NEEDS, Needs

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
# The first three run. A block in any other language is a mistake, so that none escapes.
LANGUAGES = ("python", "sh", "c", "", "text", "ebnf", "yaml")

_BLOCK = r"(?ms)^( *)```(\S*)\n(.*?)^ *```$"
_NEXT = "=== the next example ==="
_NUMBER = r"-?\d(?:[\d,]*\d)?(?:\.\d+)?(?:e-?\d+)?"
# CI runs these itself, or they need the network.
_NOT_RUN = re.compile(r"\b(pip|apt-get|venv|pytest|ruff|mypy|mkdocs)\b|\.ci/")
# A page of reference may take the quickstart's network for granted. A guide may not.
_GIVEN = """
import numpy as np
import relayq

mod, params = relayq.frontend.from_onnx("model.onnx")
qmod = relayq.load("model.rq")
with np.load("tutorials/digits/data.npz") as digits:
    dataset, images, labels = digits["calibration"][:32], digits["images"][:8], digits["labels"][:8]
image = images[:1]
"""
_C_PROGRAM = "#include <stdio.h>\n#include <stdlib.h>\nint main(void) {\n%s\nreturn 0;\n}"


class Example(NamedTuple):
    statement: str
    shown: str | None  # a `text` block that follows it at once


def needs_of(page):
    return NEEDS.get(page.stem, Needs())


def blocks(page):
    """The language and the text of each fenced block, and whether it follows another at once."""
    text, end = page.read_text(encoding="utf-8"), 0
    for match in re.finditer(_BLOCK, text):
        indent, language, body = match.groups()
        yield language, re.sub(f"(?m)^{indent}", "", body), not text[end : match.start()].strip()
        end = match.end()


def examples(page):
    found, has_run = [], False
    for language, text, follows in blocks(page):
        if language == "text" and follows and has_run:
            found[-1] = found[-1]._replace(shown=text)
        script = _runnable(text)
        shell = script and f"run_shell({script!r})"
        statement = {"python": text, "sh": shell, "c": f"run_c({text!r})"}.get(language)
        if has_run := bool(statement):
            found.append(Example(statement, None))
    return found


def _runnable(script):
    lines = script.replace("\\\n", "").splitlines()
    kept = (line for line in lines if line.strip() and not _NOT_RUN.search(line))
    return "\n".join(re.sub(r"(python -m benchmarks[^#>|]*).*", r"\1 --help", x) for x in kept)


def run_examples(page, folder):
    """What each example prints, when they run in order in `folder`."""
    _write_given_files(folder)
    needs, stands_alone = needs_of(page), page.parent.name == "guides" or page.stem == "README"
    lines = ["from support.manual import run_c, run_shell", "from support import stand_ins"]
    lines += ["" if stands_alone else _GIVEN, needs.setup]
    lines += [f"print({_NEXT!r})\n{example.statement}" for example in examples(page)]
    path = os.pathsep.join(map(str, [REPOSITORY, REPOSITORY / "tests"]))
    environment = {"PYTHONPATH": path, **(needs.environment or {})}
    printed = run(sys.executable, "-uc", "\n".join(lines), cwd=folder, **environment)
    return printed.split(f"{_NEXT}\n")[1:]


def agrees(shown, printed, tolerance):
    """`...` stands for any text, and a number for one within `tolerance` of it, as a share."""
    parts = re.split(rf"(\.\.\.|{_NUMBER}|\s+)", shown.strip())
    numbers, pattern = [], ""
    for part in parts:
        if re.fullmatch(_NUMBER, part):
            numbers.append(part)
            pattern += f"((?>{_NUMBER}))"
        else:
            pattern += {"...": ".*?", " ": r"\s*"}.get(
                " " if part.isspace() else part, re.escape(part)
            )
    match = re.fullmatch(pattern, printed.strip(), re.DOTALL)
    return bool(match) and all(
        math.isclose(*(float(x.replace(",", "")) for x in pair), rel_tol=tolerance)
        for pair in zip(numbers, match.groups(), strict=True)
    )


@functools.cache
def _quantized():
    """As the first guide makes it."""
    mod, params = relayq.frontend.from_onnx(DIGITS / "model.onnx")
    return relayq.quantize(mod, params, digits_data()["calibration"])


def _write_given_files(folder):
    (folder / "tutorials").symlink_to(REPOSITORY / "tutorials")
    shutil.copy(DIGITS / "model.onnx", folder)
    relayq.save(_quantized(), folder / "model.rq")
    for index, picture in enumerate(digits_data()["images"][:16, 0]):
        write_picture(folder / "images" / f"{index}.png", np.rint(255 * picture).astype(np.uint8))


def run_shell(script):
    """A plain `relayq` command runs in this process, which spares it the imports."""
    from relayq.cli import main  # noqa: PLC0415 - most pages have no command

    functions = f'python() {{ "{sys.executable}" "$@"; }}; relayq() {{ python -m relayq "$@"; }}'
    for line in script.splitlines():
        if re.fullmatch(r"relayq [^|&<>$;#]*", line):
            with contextlib.redirect_stderr(sys.stdout):
                assert main(shlex.split(line)[1:]) == 0, line
        else:
            command = ["bash", "-euo", "pipefail", "-c", f"{functions}\n{line}"]
            subprocess.run(command, check=True, stderr=subprocess.STDOUT)


def run_c(source):
    """A whole program or some statements, with the bundles of `build`."""
    objects = map(str, Path("build").glob("*.o"))
    headers = (f"-include{path}" for path in Path("build").glob("*.h"))
    command = ["cc", "-Ibuild", *headers, "-xc", "-", "-xnone", *objects, "-lm", "-pthread"]
    program = source if "int main" in source else _C_PROGRAM % source
    subprocess.run(command, input=program, text=True, check=True)
    subprocess.run(["./a.out"], check=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(*run_examples(Path(name).resolve(), Path(scratch)), sep=f"{_NEXT}\n")
