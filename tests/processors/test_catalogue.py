"""Catalogues against enumeration, and against a search with lists."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxbeam as jb
from jaxbeam import processors, rules
from tests.tables import (
    Table,
    assert_frequencies,
    assert_ranked,
    assert_same,
    by_step,
    log_softmax,
    ranking,
    row,
    with_x64,
)

slow = pytest.mark.slow
TABLE, PROMPTS, EOS = Table.random(), [[2], [3], [4], [5]], 1
NESTED = [[2, 1], [2, 1, 3], [4], [2, 1], [2, 1, 3, 0], [5, 5, 5], [2, 6, 6], [4, 4], [0, 2, 3]]
APART = [[2, 1], [2, 3, 3], [4], [2, 1], [2, 3, 1, 0], [5, 5, 5], [2, 6, 6], [3, 4], [0, 2, 3]]
TOGETHER = [[*item, 0, 0, 0][:4] for item in APART]
SEEN = np.int32([[0, 2, -1, 2], [0, 3, 4, 8], [-1, -1, -1, -1], [5, 6, 7, 8]])
ALLOWED = np.array([[1] * 9, [1, 1, 0] * 3, [0] * 9, [0, 1] * 4 + [1]], bool)


def left(items, example, limit=4):
    kept = ALLOWED[example] & ~np.isin(range(len(items)), SEEN[example])
    return {tuple(items[i]) for i in np.flatnonzero(kept) if len(items[i]) <= limit}


def narrowed(items, **keywords):
    return [processors.choices(items, **keywords).excluding(SEEN).only(ALLOWED)]


def list_search(table, prompt, items, num_beams):
    """The K best candidates that are items finish, and the K best that start an item go on."""
    starts, beams, pool = {x[:n] for x in items for n in range(len(x))}, {(): 0.0}, {}
    while beams:
        candidates = ranking(
            {
                (*tokens, token): total + log_prob
                for tokens, total in beams.items()
                for token, log_prob in enumerate(log_softmax(table.logits([*prompt, *tokens])))
                if (*tokens, token) in items or (*tokens, token) in starts
            }
        )
        pool |= {x: total for x, total in candidates[:num_beams] if x in items}
        beams = dict([entry for entry in candidates if entry[0] in starts][:num_beams])
    return ranking(pool)[:num_beams]


@slow
def test_enough_beams_give_each_user_exactly_the_items_left_that_fit():
    limits = [4, 3, 4, 3]
    result = jb.beam_search(
        TABLE.model(4, eos_id=EOS),
        PROMPTS,
        num_beams=9,
        max_new_tokens=limits,
        processors=narrowed(NESTED, eos=False),
    )
    for b, prompt in enumerate(PROMPTS):
        items = left(NESTED, b, limits[b])
        assert_ranked(result, ranking({x: np.mean(TABLE.log_probs(prompt, x)) for x in items}), b)
        assert (result.status[b, : len(items)] == jb.Status.STOP_SEQUENCE).all()


@slow
@pytest.mark.parametrize(
    ("method", "count", "lengths"),
    [("excluding", 500, (3, 3)), ("excluding", 2000, (1, 4)), ("only", 2000, (1, 4))],
)
def test_few_beams_are_never_spent_on_a_prefix_with_nothing_left(method, count, lengths):
    table = Table.random(vocab=300)
    for seed in range(4):
        # The first two levels take several passes to read, and the others one.
        rng = np.random.default_rng(seed)
        ids = rng.integers([(3, 300)[seed % 2], 300, 3, 3], size=(count, 4)).tolist()
        items = [tuple(x[: rng.integers(lengths[0], lengths[1] + 1)]) for x in ids]
        allowed, limits = rng.random((4, count)) < [[0.9], [0.5], [0.02], [0.004]], [4, 3, 3, 4]
        catalogue = processors.choices(items, eos=False)
        seen = [np.flatnonzero(~flags).tolist() for flags in allowed]
        result = jb.beam_search(
            table.model(4),
            PROMPTS,
            num_beams=20,
            max_new_tokens=limits,
            brevity_penalty=0,
            processors=[catalogue.only(allowed) if method == "only" else catalogue.excluding(seen)],
        )
        for b, prompt in enumerate(PROMPTS):
            kept = {items[i] for i in np.flatnonzero(allowed[b]) if len(items[i]) <= limits[b]}
            assert_ranked(result, list_search(table, prompt, kept, 20), b)


KEY = {"prng_key": jax.random.key(0)}
COMPLETE = {
    "ctranslate2": (jb.beam_search, NESTED, {"rule": rules.ctranslate2()}),
    "axlearn": (jb.beam_search, NESTED, {"rule": rules.axlearn()}),
    "flax": (jb.beam_search, APART, {"rule": rules.flax()}),
    "in_beam": (jb.beam_search, NESTED, {"rule": rules.in_beam()}),
    "beam sampling": (jb.beam_search, APART, KEY),
    "groups": (jb.beam_search, NESTED, {"num_beams": 18, "num_groups": 2, "diversity_penalty": 1}),
    "sample": (jb.sample, APART, KEY | {"num_decodes": 2000}),
    "distinct": (jb.sample, TOGETHER, KEY | {"num_decodes": 9, "replace": False}),
}


@slow
@pytest.mark.parametrize("name", COMPLETE)
def test_every_search_finds_all_that_is_left_and_nothing_else(name):
    search, items, keywords = COMPLETE[name]
    keywords = ({"num_beams": 9} if search is jb.beam_search else {}) | keywords
    chain, model = narrowed(items, eos=False), by_step([[1 / 7] * 7])
    result = search(model, PROMPTS, max_new_tokens=4, processors=chain, **keywords)
    for b, outputs in enumerate(result.to_lists()):
        assert set(map(tuple, outputs)) == left(items, b)
        assert name in ("groups", "sample") or len(outputs) == len(left(items, b))


@slow
def test_greedy_search_and_sampling_renormalise_over_what_is_left():
    catalogue = processors.choices([[0, 1], [1, 0], [1, 2], [2], [1, 1]], eos=False)
    model, chain = by_step([[0.2, 0.5, 0.3]]), [catalogue.excluding([[0, 4]])]
    best = jb.greedy(model, [[0]], max_new_tokens=2, processors=chain)
    assert_ranked(best, [([1, 2], np.log(5 / 8 * 3 / 5))])
    draws = jb.sample(model, [[0]], num_decodes=2000, max_new_tokens=2, processors=chain, **KEY)
    expected = {(1, 0): 5 / 8 * 2 / 5, (1, 2): 5 / 8 * 3 / 5, (2,): 3 / 8}
    assert_frequencies(list(map(tuple, draws.to_lists()[0])), expected)


@slow
def test_with_eos_an_item_that_is_gone_cannot_end_and_ties_go_to_the_lower_token():
    items = [[2], [2, 0], [2, 4], [2, 6], [2, 3]]
    chain = [processors.choices(items).excluding([[4], [0]])]
    model = by_step([[1 / 7] * 7], eos_id=[5, 3, 5])
    result = jb.beam_search(model, [[0]] * 2, num_beams=9, max_new_tokens=2, processors=chain)
    assert result.to_lists() == [
        [[2, 0], [2, 3], [2, 4], [2, 5], [2, 6]],
        [[2, 0], [2, 3], [2, 4], [2, 6]],
    ]


@slow
def test_a_forced_prefix_picks_among_the_items_left():
    chain, prefix = narrowed(NESTED, eos=False), [[2, 1, 3], [2, 1], [2], [5]]
    result = jb.beam_search(
        TABLE.model(4), PROMPTS, max_new_tokens=4, processors=chain, forced_prefix=prefix
    )
    assert list(map(sorted, result.to_lists())) == [[[2, 1, 3], [2, 1, 3, 0]], [[2, 1, 3]], [], []]


@slow
def test_every_driver_and_order_of_narrowing_agrees(compiled):
    catalogue, settings = processors.choices(APART, eos=False), {"max_new_tokens": 4}

    def search(chain, **keywords):
        return jb.beam_search(TABLE.model(4), PROMPTS, processors=chain, **settings, **keywords)

    expected = search(narrowed(APART, eos=False))
    twice = catalogue.only(np.ones(9, bool)).excluding(SEEN[:, :2]).only(ALLOWED)
    assert_same(search([twice.excluding(SEEN[:, 2:])], batch_size=2), expected)

    traced = jax.jit(lambda catalogue, seen, mask: search([catalogue.only(mask).excluding(seen)]))
    with with_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(traced(catalogue, np.where(SEEN < 0, [9, -9, 99, -2], SEEN), ALLOWED), expected)

    engine, results = jb.Engine(TABLE.model(), **settings), {}
    for prompt, seen, allowed in zip(PROMPTS, SEEN, ALLOWED, strict=True):
        engine.add(prompt, processors=[catalogue.excluding(seen[seen >= 0]).only(allowed[None])])
    while len(engine):
        results |= {x.request: x.result for x in engine.step()}
    for b, result in results.items():
        assert_same(result, row(expected, b))

    compiled.clear()
    assert search([catalogue.excluding(SEEN[::-1]).only(~ALLOWED)]).to_lists()[2]
    assert not compiled


@slow
@pytest.mark.parametrize("offset", [-300.0, 300.0])
def test_logits_of_any_size_are_normalised(offset):
    table = Table(TABLE.by_token + offset, TABLE.by_position, TABLE.by_state)
    chain = [processors.choices(TOGETHER, eos=False)]
    result = jb.beam_search(table.model(), [[2]], max_new_tokens=4, processors=chain)
    expected = list_search(table, [2], set(map(tuple, TOGETHER)), 4)
    assert_ranked(result, [(item, total / 4) for item, total in expected])


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_users_may_be_split_over_devices(kind):
    def search(catalogue, prompts, seen, allowed):
        chain = [catalogue.excluding(seen).only(allowed)]
        return jb.beam_search(by_step([[1 / 7] * 7]), prompts, max_new_tokens=4, processors=chain)

    mesh, rows = jax.make_mesh((2,), ("data",), (kind,)), PartitionSpec("data")
    if kind == AxisType.Auto:
        search = jax.shard_map(
            search, mesh=mesh, in_specs=(PartitionSpec(), *[rows] * 3), out_specs=rows
        )
    catalogue = processors.choices(TOGETHER, eos=False)
    with jax.set_mesh(mesh):
        result = jax.jit(search)(
            catalogue, *jax.device_put((np.int32(PROMPTS), SEEN, ALLOWED), rows)
        )
    for b, outputs in enumerate(result.to_lists()):
        assert list(map(tuple, outputs)) == sorted(left(TOGETHER, b))[:4]


def test_an_array_of_items_may_be_padded():
    table = np.int32([[*item, -1, -1, -1][:4] for item in NESTED])
    assert_same(processors.choices(table), processors.choices(NESTED))


def search_with(*chain, search=jb.greedy, **keywords):
    return search.read(TABLE.model(), [[2]], max_new_tokens=4, processors=chain, **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.excluding([[9]]), "index 9.*9 items"),
        (lambda x: x.excluding([[-2]]), "excluding holds -2"),
        (lambda x: x.excluding([[0.5]]), "excluding must hold integers"),
        (lambda x: x.excluding(3), r"indices \[batch, M\]"),
        (lambda x: x.only([[True] * 8]), r"booleans \[batch, 9\]"),
        (lambda x: x.only([[1] * 9]), r"booleans \[batch, 9\]"),
        (lambda x: x.excluding(SEEN).excluding(SEEN[:2]), "2 and 4 rows"),
        (lambda x: search_with(x.excluding(SEEN)), "4 rows.*1 examples"),
        (lambda x: search_with(x, x), "another constraint"),
        (lambda x: search_with(x, min_new_tokens=2), "min_new_tokens"),
        (lambda x: search_with(x, search=jb.sample, **KEY), "start of another"),
        (lambda x: processors.choices([[2], []], eos=False), "item 1"),
        (lambda x: processors.choices([[[2]]], per_example=True).only([True]), "per_example"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(processors.choices(NESTED, eos=False))
