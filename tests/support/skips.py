"""In CI, a test that lacks a tool or shared data fails, where elsewhere it is skipped.

`MAY_LACK` lists the Python packages that the environment is meant to be without; by default, any.
`SKIPPED_TESTS` names a file for the tests that were skipped, so that a fuller one can run them.
"""

import os
import re
from pathlib import Path

import pytest

_LACKS_PACKAGE = re.compile(r"could not import '(\w+)|the (\w+) extra")
# No install would help these.
_NEVER_HERE = re.compile(r"NVIDIA|has no CUDA|version of onnx")


def _is_excused(reason):
    if not (lack := _LACKS_PACKAGE.search(reason)):
        return bool(_NEVER_HERE.search(reason))
    may_lack = os.environ.get("MAY_LACK")
    return may_lack is None or (lack[1] or lack[2]) in may_lack.split()


def _judged(report, of_other_platforms=()):
    is_ci = os.environ.get("CI", "").lower() in ("true", "1")
    if is_ci and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in of_other_platforms and not _is_excused(reason):
            report.outcome, report.longrepr = "failed", f"CI may not skip this test: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A `skipif` mark says which platforms a test is for. What is missing is found as it runs."""
    reasons = [mark.kwargs["reason"] for mark in item.iter_markers("skipif")]
    return _judged((yield), [reason for reason in reasons if not _LACKS_PACKAGE.search(reason)])


def pytest_terminal_summary(terminalreporter):
    if path := os.environ.get("SKIPPED_TESTS"):
        tests = {x.nodeid.partition("[")[0] for x in terminalreporter.stats.get("skipped", [])}
        Path(path).write_text("".join(f"{test}\n" for test in sorted(tests)))
