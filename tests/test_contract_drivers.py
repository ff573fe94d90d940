"""Every kind of model gives the same results under every driver, whatever the features."""

import functools

import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from tests import kinds
from tests.kinds import DRIVERS, EOS, VOCAB, Case, assert_agree, batch_call
from tests.tables import Table

PROMPTS = [[2, 3, 4, 5, 2], [3], [EOS, 0, 4], [6, 6], [5, 4, 3, 2]]
LIMITS, HEAT = np.int32([4, 6, 2, 5, 3]), np.float32([0.5, 1, 2, 0.7, 1.3])
MAIN_KINDS = ("closure", "linen", "gpt2")
OTHER_KINDS = ("function", "beam-aware", "own", "t5", "explicit")


@pytest.fixture(scope="module")
def kind(tiny_model):
    return kinds.kinds(tiny_model).__getitem__


@pytest.fixture(scope="module")
def usual_case(kind):
    @functools.cache
    def make(name):
        def keywords(rows):
            chain = [processors.temperature(HEAT[rows])]
            return {"num_beams": 2, "max_new_tokens": LIMITS[rows], "processors": chain}

        case = Case(kind(name), jb.beam_search, PROMPTS, keywords)
        return case, batch_call(case)

    return make


def kinds_and_drivers():
    for name in (*MAIN_KINDS, *OTHER_KINDS):
        for driver in DRIVERS:
            # Without jit, each operation of the model compiles by itself.
            is_quick = name in MAIN_KINDS and (driver != "python" or name == "closure")
            is_quick |= (name, driver) == ("t5", "engine")
            yield pytest.param(name, driver, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "driver"), list(kinds_and_drivers()))
def test_a_driver_gives_the_results_of_a_batch_call(usual_case, name, driver):
    case, expected = usual_case(name)
    assert_agree(DRIVERS[driver](case), expected)


@pytest.mark.parametrize("name", MAIN_KINDS)
def test_nearby_lengths_limits_and_batch_sizes_share_their_programs(usual_case, name, compiled):
    case, _ = usual_case(name)
    batch_call(case)  # Only the latest programs are kept, and other tests have run since.
    compiled.clear()
    # A closure may have captured something of each example, so it keeps the caller's batch.
    for batch, length, limit in [(6, 16, 1), (7, 1, 16), (8, 9, 11)]:
        batch = len(PROMPTS) if name == "closure" else batch
        chain = [processors.temperature(0.3)]
        result = jb.beam_search(
            case.kind.model(batch),
            [[2] * length] * batch,
            num_beams=2,
            max_new_tokens=limit,
            processors=chain,
        )
        assert result.tokens.shape == (batch, 2, limit)
    assert compiled == []


def test_a_regroupable_closure_shares_its_programs_between_batch_sizes(compiled):
    table = Table.random()
    expected = jb.greedy(table.model(5, eos_id=EOS), PROMPTS, max_new_tokens=6).to_lists()
    model = table.model(1, eos_id=EOS, regroupable=True)
    for batch in (5, 3, 2):
        compiled.clear()
        assert jb.greedy(model, PROMPTS[:batch], max_new_tokens=6).to_lists() == expected[:batch]
        assert batch == 5 or not compiled


def random_case(kind, seed):
    """Picks a search and its features. Each number differs from one example to the next."""
    rng, count = np.random.default_rng(seed), 4
    prompts = [rng.integers(VOCAB, size=rng.integers(1, 5)).tolist() for _ in range(count)]

    def phrases(most, longest=2):
        return [rng.integers(2, VOCAB, rng.integers(1, longest + 1)).tolist() for _ in range(most)]

    def each(make):
        return [make() for _ in range(count)]

    keys = np.asarray(rng.integers(2**31, size=(count, 2)), np.uint32)
    search, shared, own = [
        (jb.beam_search, {"num_beams": 3}, {}),
        (jb.beam_search, {"num_beams": 2, "rule": rules.ctranslate2(1.5)}, {}),
        (jb.beam_search, {"num_beams": 2, "rule": rules.axlearn()}, {}),
        (jb.beam_search, {"num_beams": 3, "rule": rules.in_beam()}, {}),
        (jb.beam_search, {"num_beams": 2}, {"prng_key": keys}),
        (jb.beam_search, {"num_groups": 2, "diversity_penalty": 0.6}, {}),
        (
            jb.beam_search,
            {"num_beams": 3},
            {"required_phrases": each(lambda: phrases(rng.integers(3)))},
        ),
        (jb.greedy, {}, {}),
        (jb.sample, {"num_decodes": 3}, {"prng_key": keys}),
        (jb.sample, {"num_decodes": 2, "replace": False}, {"prng_key": keys}),
        (jb.alternatives, {"num_decodes": 2}, {}),
    ][seed % 11]
    own["max_new_tokens"] = rng.integers(3, 7, count)
    features = {
        "min_new_tokens": rng.integers(3, size=count),
        "eos_id": each(lambda: [EOS, *rng.integers(VOCAB, size=rng.integers(2)).tolist()]),
        "forced_prefix": each(lambda: rng.integers(2, VOCAB, rng.integers(3)).tolist()),
    }
    own |= {name: value for name, value in features.items() if rng.random() < 0.5}
    features = {
        "stop_sequences": phrases(2),
        "shortlist": [2, 3, 5, 6],
        "return_eos": False,
        "return_prefix": False,
        "pad_id": -100,
    }
    shared |= {name: value for name, value in features.items() if rng.random() < 0.3}

    numbers, seqs, bias = rng.uniform(0.5, 1.0, count), phrases(5, 3), rng.normal(size=count)
    catalogue = processors.choices(seqs)
    makers = [
        lambda rows: processors.temperature(numbers[rows]),
        lambda rows: processors.repetition_penalty(1 / numbers[rows]),
        lambda rows: processors.top_p(numbers[rows]),
        lambda rows: processors.no_repeat_ngram(2),
        lambda rows: processors.boost_phrases(seqs[:2], 0.8),
        lambda rows: processors.suppress_sequences(seqs[2:]),
        lambda rows: lambda scores, context: scores.at[..., 3].add(np.float32(bias[rows])[:, None]),
    ]
    if "stop_sequences" not in shared:
        makers.append(lambda rows: catalogue)
    chain = [makers[i] for i in rng.permutation(len(makers))[: rng.integers(4)]]

    def keywords(rows):
        picked = {
            name: value[rows] if isinstance(value, np.ndarray) else [value[row] for row in rows]
            for name, value in own.items()
        }
        return shared | picked | {"processors": [make(rows) for make in chain]}

    names = (*MAIN_KINDS, *OTHER_KINDS)
    return Case(kind(names[seed % len(names)]), search, prompts, keywords)


@pytest.mark.parametrize(
    "seed", [4, 8, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(11, 22))]
)
def test_random_features_give_the_same_results_under_every_driver(kind, seed):
    case = random_case(kind, seed)
    expected = batch_call(case)
    for name, driver in DRIVERS.items():
        if name != "python" or seed % 7 == 0:
            assert_agree(driver(case), expected)
