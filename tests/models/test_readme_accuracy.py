"""The reference models keep the accuracy that the README gives, by the manual's method."""

import re

import pytest

from benchmarks import manual, zoo
from support import REPOSITORY
from support.networks import Network

MOST_LOST_DB = 1.0


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.REFERENCE)
def test_a_reference_model_loses_at_most_a_decibel(name):
    if zoo.has_random_weights():
        pytest.skip("the README's figures are for the published weights")
    table = manual.accuracy(REPOSITORY)
    [recorded] = [float(row["relayq"]) for row in table.records() if row["Model"] == name]
    samples = re.search(r"--samples (\d+)", table.command)[1]
    network = Network(name, int(samples), whole_outputs=False)
    measured = network.sqnr_db(network.int8_model)
    print(f"{name}: {measured:.1f} dB")
    assert measured >= recorded - MOST_LOST_DB
