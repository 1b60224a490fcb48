"""The reference models keep the accuracy that the README gives, by the manual's method."""

import re

import pytest

from benchmarks import zoo
from support import REPOSITORY
from support.networks import Network

MOST_LOST_DB = 1.0


def readme_figures():
    """The SQNR column of the README's table, by the name of each model in the zoo."""
    lines = (REPOSITORY / "README.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    (column,) = [row.index("SQNR, dB") for row in rows if "SQNR, dB" in row]
    return {
        name: float(row[column])
        for row in rows
        for name in zoo.REFERENCE
        if row[column:] and row[0].lower().replace("-", "").startswith(name)
    }


def manual():
    return (REPOSITORY / "docs/accuracy.md").read_text(encoding="utf-8")


def test_the_readme_and_the_manual_give_one_figure_for_each_model():
    figures = dict(re.findall(r"^\| (\w+) \| relayq \| ([\d.]+) \|", manual(), re.MULTILINE))
    assert readme_figures() == {name: float(figures[name]) for name in zoo.REFERENCE}


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.REFERENCE)
def test_a_reference_model_loses_at_most_a_decibel(name):
    if zoo.has_random_weights():
        pytest.skip("the README's figures are for the published weights")
    samples = re.search(r"`python -m benchmarks [^`]*--samples (\d+)", manual())[1]
    network = Network(name, int(samples), whole_outputs=False)
    measured = network.sqnr_db(network.int8_model)
    print(f"{name}: {measured:.1f} dB")
    assert measured >= readme_figures()[name] - MOST_LOST_DB
