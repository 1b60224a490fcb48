"""`--state`, and models that remember theirs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import relayq
from support.streams import CACHE, WIDTH, decoder, normal, recurrent

CHUNKS = normal(24, 2, WIDTH)


@pytest.fixture(autouse=True)
def files(cli):
    relayq.save(recurrent(), "cell.rq")
    relayq.save(decoder(), "decoder.rq")
    np.save("chunks.npy", CHUNKS)


def streamed(chunks):
    stream = relayq.build(recurrent(), state={"h_next": "h"}).stream()
    return np.stack([stream(chunk) for chunk in chunks])


def test_quantize_remembers_the_state_for_the_other_commands(cli):
    cli("quantize cell.rq --state h_next=h --data chunks.npy -o int8.rq")
    assert cli.json("inspect int8.rq")["state"] == {"h_next": "h"}
    report = cli.json("compare cell.rq int8.rq --data chunks.npy")
    assert report["calls"] == len(CHUNKS)
    assert all(output["sqnr_db"] > 30 for output in report["outputs"])
    cli("profile cell.rq --state h_next=h --data chunks.npy -o p.yaml")
    again = cli.json("quantize cell.rq --state h_next=h --load-profile p.yaml -o again.rq")
    assert again["accuracy"] == cli.json("inspect int8.rq")["accuracy"]


def test_run_starts_again_with_each_file_of_several_chunks(cli):
    np.save("more.npy", CHUNKS[:3])
    cli("run cell.rq --state h_next=h --data chunks.npy more.npy -o y.npy")
    assert_array_equal(np.load("y.npy"), np.concatenate([streamed(CHUNKS), streamed(CHUNKS[:3])]))


def test_rows_and_files_of_one_chunk_follow_each_other(cli):
    rows = CHUNKS[:4, :1]
    np.save("rows.npy", rows[:, 0])
    for index, row in enumerate(rows):
        np.save(f"part{index}.npy", row)
    for data in ("rows.npy", "part?.npy"):
        cli("run cell.rq --state h_next=h -o y.npy --data", data)
        assert_array_equal(np.load("y.npy"), streamed(rows)[:, 0])


def test_data_that_gives_the_state_is_passed_by_hand(cli):
    np.savez("both.npz", x=CHUNKS[0], h=CHUNKS[1])
    cli("run cell.rq --state h_next=h --data both.npz -o y.npz")
    assert_array_equal(np.load("y.npz")["y"], relayq.build(recurrent())(CHUNKS[1], CHUNKS[0])[1])


def test_a_pattern_names_a_whole_cache_and_bench_fills_it(cli):
    assert cli.json("inspect decoder.rq --state *_next=*")["state"] == CACHE
    words = f"bench decoder.rq --state *_next=* --shape x=1,1,{WIDTH} --runs 9"
    short, long = (
        sum(step["macs"] for step in cli.json(words, "--cache-length", n)["steps"]) for n in (1, 11)
    )
    assert long - short == 10 * 2 * WIDTH


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("inspect cell.rq --state h_next", 2, "expected names such as"),
        ("inspect cell.rq --state *_next=h", 2, "expected names such as"),
        ("inspect cell.rq --state hnext=h", 1, "did you mean 'h_next'"),
        ("inspect cell.rq --state new*=*", 1, "names the output 'new*'"),
        ("run cell.rq --state h_next=h --data chunks.npy --minibatch 2", 1, "join chunks"),
        ("bench cell.rq --state h_next=h --cache-length 4", 1, "whose state grows"),
    ],
)
def test_mistakes(cli, words, status, message):
    assert message in cli.fails(words, status=status)
