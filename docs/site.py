"""MkDocs hooks that make a site of Markdown that was written to be read in the repository.

Files outside `docs/` become pages, and a comment `<!-- ::: NAME... -->` becomes the reference for:

- `relayq.quantize`, a public name; `relayq.Model:run,stream`, with members; `relayq.transform.*`;
- `LayerRow`, a class that a call returns, wherever it is defined;
- `relayq --help`, every command.
"""

import argparse
import functools
import os
import posixpath
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File

import relayq
from relayq.cli import build_parser

ROOT = Path(__file__).parents[1]
_OUTSIDE = (
    "README.md",
    "CHANGELOG.md",
    "LICENSE",
    "tutorials/*.py",
    "tutorials/*/README.md",
    "benchmarks/results/tables/*.json",
)


def _page_for(path: str) -> str:
    """The site's name for a file of the repository."""
    if path == "README.md":
        return "index.md"
    stem, suffix = posixpath.splitext(path.removeprefix("docs/"))
    return stem + (suffix if suffix == ".svg" else ".md")


_SOURCES = {
    _page_for(name): name
    for pattern in _OUTSIDE
    for name in (path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob(pattern)))
}


def on_files(files, config):
    for page, source in _SOURCES.items():
        path = ROOT / source
        text = path.read_text(encoding="utf-8")
        if path.suffix != ".md":
            text = f"# {source}\n\n````{path.suffix[1:] or 'text'}\n{text}````\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    name = page.file.src_uri
    source = _SOURCES.get(name, f"docs/{name}")
    if not source.endswith(".md"):
        return markdown

    def moved(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[1]))
        return "](" + posixpath.relpath(_page_for(target), posixpath.dirname(name) or ".")

    markdown = re.sub(r"\]\(([\w./-]+)(?=[#)])", moved, markdown)
    return re.sub(r"(?s)<!-- ::: (.*?) -->", lambda found: _reference(found[1]), markdown)


def _reference(names: str) -> str:
    if names == "relayq --help":
        return _commands()
    return "\n".join(map(_directive, names.split()))


def _directive(name: str) -> str:
    if name.endswith(".*"):
        module = functools.reduce(getattr, name.split(".")[1:-1], relayq)
        return "\n".join(_directive(name[:-1] + each) for each in module.__all__)
    name, _, members = name.partition(":")
    options = f"members: [{members}]"
    if "." not in name:
        name, options = _class_named(name), f"{options}, show_root_full_path: false"
    return f"::: {name}\n    options: {{{options}}}\n"


def _class_named(name: str) -> str:
    for public in relayq.__all__:
        getattr(relayq, public)  # most are imported late
    modules = (module for key, module in sys.modules.items() if key.startswith("relayq."))
    [found] = {vars(module)[name] for module in modules if name in vars(module)}
    return f"{found.__module__}.{name}"


def _commands() -> str:
    os.environ["COLUMNS"] = "88"  # argparse wraps to it
    [commands] = (x for x in build_parser()._actions if isinstance(x, argparse._SubParsersAction))
    sections = (
        f"## relayq {name}\n\n```text\n{parser.format_help()}```\n"
        for name, parser in commands.choices.items()
    )
    return "\n".join(sections)
