"""Generating gives what the model's own logits say, at less cost."""

import functools

import numpy as np
import pytest

import relayq
from benchmarks import scores
from relayq.language import decoder
from relayq.language.generation import Session
from relayq.language.sampling import Sampler
from relayq.passes.decoding import hoist, kl_divergence, with_last_logits
from relayq.passes.lowering import ComputeUsedRows
from relayq.passes.quantization.attributes import BOUNDS
from relayq.tuning import sensitivity
from support.language import CONTEXT, END, START, WORDS, tiny

PROMPT = [5, 80, 17, 200]
SOUND = np.random.default_rng(0).standard_normal((1, 11, 8), np.float32)


@functools.cache
def built(target="reference", has_encoder=False):
    return relayq.build(tiny(has_encoder), target=target)


def greedy(model, ids, count, **others):
    """With no cache: the whole sequence again for each token."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(ids=np.array([ids]), **others)[0, -1].argmax()))
    return ids[-count:]


def generated(model, ids=PROMPT, count=12, **options):
    return list(relayq.generate(model, ids, max_new_tokens=count, **{"stop": (), **options}))


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_greedy_tokens_are_the_likeliest(target):
    tokens = generated(built(target))
    assert tokens == greedy(built(), PROMPT, 12)
    assert len(set(tokens)) > 6
    assert {type(token) for token in tokens} == {int}


def test_a_long_prompt_is_read_in_parts(monkeypatch):
    monkeypatch.setattr(decoder, "_PART_TOKENS", 3)
    assert generated(built(), range(10, 20)) == greedy(built(), range(10, 20), 12)


def test_only_the_last_row_of_logits_is_computed():
    main = ComputeUsedRows().run(with_last_logits(relayq.transform.Simplify()(tiny()).main))
    assert [x.shape[1] for x in main.nodes if x.op.name == "nn.dense" and WORDS in x.shape] == [1]


def test_a_stop_token_is_the_last():
    tokens = generated(built())
    assert generated(built(), stop=[tokens[3]]) == tokens[:4]
    ending = relayq.build(tiny(end=[tokens[3]]), target="reference")
    assert generated(ending, stop=None) == tokens[:4]
    assert generated(ending) == tokens
    assert generated(ending, count=0) == []


def test_generating_ends_where_the_context_does():
    assert len(generated(built(), [7] * (CONTEXT - 2))) == 3
    with pytest.raises(relayq.Error, match=f"{CONTEXT + 1} tokens, .* context length is {CONTEXT}"):
        relayq.generate(built(), [7] * (CONTEXT + 1), max_new_tokens=1)


def test_an_empty_prompt_is_the_start_token():
    assert generated(built(), []) == generated(built(), [START])


def test_generators_of_one_model_are_independent():
    prompts = PROMPT, [9]
    both = (relayq.generate(built("cpu"), ids, max_new_tokens=12, stop=()) for ids in prompts)
    in_turns = zip(*zip(*both, strict=True), strict=True)
    assert list(map(list, in_turns)) == [generated(built("cpu"), ids) for ids in prompts]


def test_a_session_reads_only_what_is_new(monkeypatch):
    session, lengths, run = Session(built()), [], relayq.Stream.run
    monkeypatch.setattr(
        relayq.Stream, "run", lambda self, feed: lengths.append(feed["ids"].size) or run(self, feed)
    )
    longer = [*PROMPT, *session.generate(PROMPT, 2, Sampler()), 30, 31]
    answers = [list(session.generate(ids, 2, Sampler())) for ids in (longer, longer[1:], PROMPT)]
    assert lengths == [4, 1, 3, 1, 7, 1, 4, 1]
    assert answers == [greedy(built(), ids, 2) for ids in (longer, longer[1:], PROMPT)]


def test_suppressed_tokens_are_not_chosen():
    first, second = generated(built(), count=2)
    never, later = (
        generated(relayq.build(tiny(**{rule: [first, second]}), target="reference"), ids)
        for rule, ids in (("suppressed", PROMPT), ("suppressed_first", PROMPT[:3]))
    )
    assert not {first, second} & set(never)
    assert later == generated(built(), PROMPT[:3])


def test_a_seed_repeats_a_sample():
    first, again, other = (generated(built(), temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    for narrowest in {"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-320}:
        assert generated(built(), **{"temperature": 5, **narrowest}) == generated(built())


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 0, 4, 3]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 9]),
        ({"top_k": 2}, [0, 8, 0, 4, 0]),
        ({"top_p": 0.8}, [0, 8, 0, 4, 3]),
        ({"top_p": 1}, [1, 8, 0, 4, 3]),
        ({"top_k": 3, "top_p": 0.78}, [0, 8, 0, 4, 0]),
    ],
)
def test_tokens_come_as_often_as_their_probabilities_say(options, weights):
    sample = Sampler(**{"temperature": 1, "seed": 0, **options})
    logits = np.array([0, np.log(8), -np.inf, np.log(4), np.log(3)], np.float32) + 500
    counts = np.bincount([sample(logits) for _ in range(4000)], minlength=5)
    np.testing.assert_allclose(counts / 4000, np.divide(weights, sum(weights)), atol=0.025)
    assert list(counts > 0) == [weight > 0 for weight in weights]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(relayq.Error, match="logit of nan"):
        Sampler()(np.array([1, np.nan, 2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": "hello"}, "list of token ids.*Tokenizer"),
        ({"ids": [[1, 2]]}, "flat list"),
        ({"ids": [1.5]}, "token ids"),
        ({"ids": [3, WORDS]}, f"token {WORDS}"),
        ({"ids": [-1]}, "token -1"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"stop": END}, "stop must be"),
        ({"encoder_inputs": {"sound": SOUND}}, "has no encoder"),
        ({"model": tiny()}, "from relayq.build"),
        ({"model": built(has_encoder=True)}, "encoder_inputs.*'sound'"),
        ({"model": relayq.build(relayq.cut(tiny(), outputs="k"))}, "cannot generate"),
    ],
)
def test_a_mistake_is_found_before_the_first_token(arguments, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.generate(**{"model": built(), "ids": PROMPT, "max_new_tokens": 1, **arguments})


def test_a_wrong_target_is_found_by_build():
    with pytest.raises(relayq.Error, match="target 'gpu'"):
        relayq.build(tiny(), target="gpu")


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_an_encoder_decoder_starts_with_its_start_token(target):
    expected = greedy(built(has_encoder=True), [START, 9], 12, sound=SOUND)
    for ids in [9], [START, 9]:
        assert generated(built(target, True), ids, encoder_inputs={"sound": SOUND}) == expected
    assert generated(built(target, True), [9], encoder_inputs={"sound": -SOUND}) != expected


def test_the_encoder_and_its_keys_are_hoisted():
    parts = hoist(relayq.transform.Simplify()(tiny(has_encoder=True)).main, ["sound"])
    assert [sum(x.op.name == "nn.dense" for x in part.nodes) for part in parts] == [3, 4]
    assert len(parts[0].outputs) == 2


def test_a_loud_input_of_the_encoder_takes_the_fallback():
    rng = np.random.default_rng(0)
    sounds, ids = rng.standard_normal((16, 1, 11, 8), np.float32), rng.integers(9, size=(16, 1, 6))
    qmod = relayq.quantize(tiny(True), dataset=zip(sounds, ids, strict=True), min_sqnr_db=15)
    assert BOUNDS in qmod.attrs
    model = relayq.build(qmod, target="reference")
    with pytest.warns(relayq.PerformanceWarning, match="'sound' is far beyond"):
        tokens = generated(model, [], encoder_inputs={"sound": SOUND * 30})
    with pytest.warns(relayq.PerformanceWarning):
        assert tokens == greedy(model, [START], 12, sound=SOUND * 30)


@pytest.mark.parametrize("has_data", [False, True])
def test_quantizing_estimates_the_kl_divergence(has_data, tmp_path):
    ids = np.random.default_rng(0).integers(WORDS, size=(24, 1, 48))
    qmod = relayq.quantize(tiny(), dataset=list(ids[8:]) if has_data else None)
    relayq.save(qmod, tmp_path / "tiny.rq")
    model = relayq.build(relayq.load(tmp_path / "tiny.rq"))
    assert [x.name for x in model.outputs] == ["logits", "k", "v"]
    weighted = [row.precision for row in relayq.layers(qmod) if row.weight_bits]
    assert weighted == ["int8", "int8", "int8", "int16"]
    found = scores.kl_divergence(built()(ids[:8, 0]), model(ids[:8, 0]))
    [(name, estimate)] = relayq.accuracy(qmod).items()
    assert name == "logits"
    assert found / 2 < kl_divergence(estimate) < 2 * found < 0.01
    assert generated(model, count=3) == greedy(model, PROMPT, 3)


@pytest.mark.filterwarnings("ignore::relayq.PerformanceWarning")
def test_the_search_moves_layers_of_one_kind_together(monkeypatch):
    units, unit = [], sensitivity._unit
    monkeypatch.setattr(sensitivity, "MOST_UNITS", 1)
    monkeypatch.setattr(sensitivity, "_unit", lambda *a: units.append(a[0]) or unit(*a))
    ids = np.random.default_rng(0).integers(WORDS, size=(8, 1, 16))
    relayq.quantize(tiny(), dataset=list(ids), min_sqnr_db=50)
    assert sorted(map(len, units)) == [1, 1, 1, 3]  # two tables, the last layer, and the others


def test_a_profile_and_a_metric_serve_a_language_model():
    ids = np.random.default_rng(0).integers(WORDS, size=(8, 1, 16))
    profile = relayq.profile(tiny(), None, list(ids))
    assert {sample.inputs[1].size for sample in profile.samples.values()} == {0}

    def metric(model):
        return -scores.kl_divergence(built()(ids[0]), model(ids[0]))

    qmod = relayq.quantize(tiny(), profile=profile, metric=metric, max_drop=0.01)
    assert -0.01 < metric(relayq.build(qmod)) < 0
