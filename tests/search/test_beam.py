"""Beam search against plain searches, enumeration, and faults that other decoders have had."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from tests.tables import (
    Table,
    assert_ranked,
    assert_same,
    by_step,
    contains,
    plain_beam_search,
    ranking,
)

ALL_RULES = [rules.transformers(), rules.ctranslate2(), rules.in_beam()]


class TestAgainstPlainSearches(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_list_based_search(self):
        search = self.variant(
            lambda model, ids, mask, alpha: jb.beam_search(
                model,
                ids,
                prompt_mask=mask,
                num_beams=3,
                max_new_tokens=9,
                eos_id=[1, 4],
                brevity_penalty=alpha,
            )
        )
        for seed in range(25):
            rng, table = np.random.default_rng(seed), Table.random(seed)
            ids, mask = rng.integers(7, size=(3, 5)), np.arange(5) < rng.integers(1, 6, (3, 1))
            alpha = rng.choice([-0.5, 0, 0.6, 1, 2])
            result = search(table.model(3), ids, mask, alpha)
            for b in range(3):
                expected = plain_beam_search(
                    table, ids[b, mask[b]].tolist(), num_beams=3, limit=9, eos=[1, 4], alpha=alpha
                )
                assert_ranked(result, expected, b)

    @chex.variants(with_jit=True, without_jit=True)
    def test_enumeration_with_more_beams_than_sequences(self):
        search = self.variant(
            lambda model: jb.beam_search(model, [[2]], num_beams=16, max_new_tokens=3, eos_id=0)
        )
        for seed in range(10):
            table = Table.random(seed, vocab=3)
            result = search(table.model())
            everything = table.everything([2], 3, eos=0)
            assert len(everything) == 15
            assert_ranked(
                result,
                ranking({output: total / len(output) for output, total in everything.items()}),
            )
            assert (result.status[0, 15], result.lengths[0, 15], result.scores[0, 15]) == (
                jb.Status.EMPTY,
                0,
                -np.inf,
            )


def test_the_python_loop_gives_the_same_result_and_real_values():
    table, seen = Table.random(), []

    def with_numpy(ids, cache):
        seen.append(len(ids))
        history = np.asarray(cache["history"]).copy()
        history[:, int(cache["length"])] = np.asarray(ids)[:, 0]
        logits = np.float32(
            [table.logits(row[: int(cache["length"]) + 1].tolist()) for row in history]
        )
        return logits, {"history": history, "length": cache["length"] + 1}

    settings = {"num_beams": 2, "max_new_tokens": 3, "eos_id": 1}
    model = jb.from_closure(with_numpy, {"history": np.zeros((1, 8), np.int32), "length": 0})
    assert_same(
        jb.beam_search(model, [[2, 3, 4]], loop="python", **settings),
        jb.beam_search(table.model(), [[2, 3, 4]], **settings),
    )
    assert seen[:3] == [1, 1, 2], "the prompt is read once per example"
    with jax.disable_jit():
        assert jb.beam_search(model, [[2, 3, 4]], **settings).lengths.max() == 3


@pytest.mark.parametrize("alpha", [-1, 0, 0.6, 2])
def test_never_loses_nothing_by_stopping(alpha):
    for seed in range(10):
        table = Table.random(seed)
        result = jb.beam_search(
            table.model(),
            [[2]],
            num_beams=2,
            max_new_tokens=12,
            eos_id=1,
            brevity_penalty=alpha,
            rule=rules.transformers("never"),
        )
        assert_ranked(
            result,
            plain_beam_search(
                table, [2], num_beams=2, limit=12, eos=[1], alpha=alpha, never_stop=True
            ),
        )


def test_never_finds_a_long_path_behind_an_early_eos():
    def fn(tokens, lengths):
        after_a = jnp.where(
            lengths[:, None] <= 5, jnp.array([0, 0, 0, 1.0]), jnp.array([1.0, 0, 0, 0])
        )
        later = jnp.where(tokens[:, 1:2] == 1, after_a, jnp.array([1.0, 0, 0, 0]))
        return jnp.log(jnp.where(lengths[:, None] == 1, jnp.array([0.4, 0.35, 0.25, 0]), later))

    result = jb.beam_search(
        jb.from_function(fn, eos_id=0),
        [[3]],
        num_beams=2,
        max_new_tokens=10,
        rule=rules.transformers("never"),
    )
    assert result.to_lists()[0][0] == [1, 3, 3, 3, 3, 0]
    assert result.scores[0, 0] == pytest.approx(-0.175, abs=1e-3)


def test_the_prompt_does_not_count_in_the_brevity_penalty():
    def fn(tokens, lengths):
        step = (tokens != 0).sum(1, keepdims=True)
        short, long = np.exp([-1.0, -1.5])
        first = jnp.array([0, 0, short, long, 1 - short - long, 0])
        ends = (tokens == 2).any(1, keepdims=True) | (step == 5)
        later = jnp.where(
            (tokens == 4).any(1, keepdims=True), 0.0, jax.nn.one_hot(jnp.where(ends[:, 0], 1, 5), 6)
        )
        return jnp.log(jnp.where(step == 0, first, later))

    result = jb.beam_search(
        jb.from_function(fn, eos_id=1), [[0], [0] * 100], num_beams=3, max_new_tokens=8
    )
    for b in range(2):
        assert_ranked(result, [([3, 5, 5, 5, 5, 1], -1.5 / 6), ([2, 1], -1.0 / 2)], b)


@pytest.mark.parametrize("rule", ALL_RULES[:2])
def test_beams_stay_live_when_several_eos_ids_rank_first(rule):
    model = by_step([[0.3, 0.25, 0.2, 0.15, 0.1], [0, 0, 1, 0, 0]], eos_id=[0, 1, 2])
    result = jb.beam_search(
        model,
        [[3]],
        num_beams=2,
        max_new_tokens=3,
        rule=rule,
        return_tree=True,
        brevity_penalty=0.1,
    )
    assert result.to_lists() == [[[0], [1]]]
    assert result.tree.tokens[0, 0].tolist() == [3, 4]


@pytest.mark.parametrize("search", [jb.beam_search, jb.greedy])
def test_pad_may_equal_eos(search):
    model = by_step(np.eye(8)[[0, 5, 6, 7]], eos_id=7, pad_id=7)
    result = search(model, [[7, 7], [7, 7]], max_new_tokens=[5, 2])
    assert result.tokens[:, 0].tolist() == [[5, 6, 7, 7, 7]] * 2
    assert result.lengths[:, 0].tolist() == [3, 2]
    assert result.status[:, 0].tolist() == [jb.Status.EOS, jb.Status.LENGTH]


@pytest.mark.parametrize("rule", ALL_RULES)
def test_one_beam_is_greedy(rule):
    for seed in range(10):
        arguments = (Table.random(seed).model(eos_id=1), [[2, 3]])
        assert (
            jb.beam_search(*arguments, num_beams=1, max_new_tokens=9, rule=rule).to_lists()
            == jb.greedy(*arguments, max_new_tokens=9).to_lists()
        )


@pytest.mark.parametrize("rule", [*ALL_RULES, rules.axlearn()])
def test_prefixes_of_different_lengths_are_kept_whole_and_give_distinct_results(rule):
    table, prefixes = Table.random(), [[], [4], [5, 1, 6]]
    table.by_token[:, 1] += 4  # EOS is always the favourite, and the last prefix even holds one.
    result = jb.beam_search(
        table.model(3, eos_id=1), [[2]] * 3, max_new_tokens=6, forced_prefix=prefixes, rule=rule
    )
    for outputs, prefix, log_probs in zip(
        result.to_lists(), prefixes, result.token_log_probs, strict=True
    ):
        assert len(set(map(tuple, outputs))) == 4
        assert all(
            tokens[: len(prefix)] == prefix and len(tokens) > len(prefix) for tokens in outputs
        )
        assert not log_probs[:, : len(prefix)].any()


@pytest.mark.parametrize("rule", [*ALL_RULES, rules.axlearn()])
def test_a_stop_sequence_ends_its_beam_and_the_prompt_stops_nothing(rule):
    def says(*chances):
        return [dict(chances).get(token, 0) for token in range(9)]

    # Prompts of three tokens start at row 2.
    model = by_step(
        [says()] * 2 + [says((8, 1)), says((7, 0.6), (6, 0.4)), says((8, 1)), says((1, 1))],
        eos_id=1,
    )
    result = jb.beam_search(
        model,
        [[7, 8, 7]],
        num_beams=2,
        max_new_tokens=6,
        stop_sequences=[[7, 8]],
        rule=rule,
        brevity_penalty=0,
    )
    assert result.to_lists() == [[[8, 7, 8], [8, 6, 8, 1]]]
    assert result.status.tolist() == [[jb.Status.STOP_SEQUENCE, jb.Status.EOS]]


def test_half_precision_scores_are_added_in_float32():
    logits = jnp.log(jnp.array([np.exp(-0.5), 1 - np.exp(-0.5)])).astype(jnp.bfloat16)
    model = jb.from_closure(lambda ids, cache: (jnp.tile(logits, (len(ids), 1)), cache), {})
    result = jb.beam_search(model, [[0]], num_beams=2, max_new_tokens=600, brevity_penalty=0)
    assert result.scores[0, 0] == pytest.approx(-300, abs=1)


def test_a_custom_brevity_penalty_ranks_the_results():
    table = Table.random(vocab=3)

    def prefer_two(*, length, raw_scores):
        return raw_scores - 3.0 * abs(length - 2)

    result = jb.beam_search(
        table.model(), [[2]], num_beams=16, max_new_tokens=3, eos_id=0, brevity_penalty=prefer_two
    )
    everything = table.everything([2], 3, eos=0).items()
    assert_ranked(
        result, ranking({x: prefer_two(length=len(x), raw_scores=total) for x, total in everything})
    )


def test_the_native_axlearn_rule_equals_the_axlearn_interface():
    table, penalty = Table.random(), jb.brevity_penalty_fn(alpha=0.6)
    model = table.model(eos_id=1)

    def normalised(ids, cache):
        logits, cache = model.tokens_to_scores(ids, cache)
        return jax.nn.log_softmax(logits), cache

    cache = {"state": np.int32([table.state([2, 3])]), "position": np.int32([2])}
    outputs = jb.beam_search_decode(
        inputs=np.int32([[2, 3, 4]]),
        time_step=np.int32([2]),
        cache=cache,
        tokens_to_scores=normalised,
        eos_id=1,
        num_decodes=3,
        max_decode_len=8,
        brevity_penalty=penalty,
    )
    result = jb.beam_search(
        model,
        [[2, 3, 4]],
        num_beams=3,
        max_new_tokens=6,
        rule=rules.axlearn(),
        brevity_penalty=penalty,
    )
    assert_same(
        (result.tokens, result.scores, result.live.tokens, result.live.scores),
        (
            outputs.sequences[..., 2:],
            outputs.scores,
            outputs.live_sequences[..., 2:],
            outputs.live_scores,
        ),
    )


class TestDiverse:
    def test_the_first_group_is_a_plain_search_and_a_huge_penalty_parts_the_groups(self):
        for seed in range(5):
            model, settings = Table.random(seed).model(), {"max_new_tokens": 5}
            diverse = jb.beam_search(
                model, [[2]], num_groups=2, diversity_penalty=1e6, return_tree=True, **settings
            )
            plain = jb.beam_search(model, [[2]], num_beams=2, return_tree=True, **settings)
            assert_same(
                jax.tree.map(lambda x: x[:, :-1, :2], diverse.tree),
                jax.tree.map(lambda x: x[:, :-1], plain.tree),
            )
            others = [
                tokens for tokens in diverse.to_lists()[0] if tokens not in plain.to_lists()[0]
            ]
            assert len(others) == 2
            assert not {x[0] for x in others} & {x[0] for x in plain.to_lists()[0]}

    def test_groups_of_one_follow_the_hamming_penalty(self):
        for seed in range(10):
            table, outputs = Table.random(seed), [[], [], []]
            for _ in range(5):
                taken = np.zeros(7)
                for output in outputs:
                    output.append(int(np.argmax(table.logits([2, *output]) - 0.8 * taken)))
                    taken[output[-1]] += 1
            # A sixth token is decoded, because the last step takes no beam forward.
            result = jb.beam_search(
                table.model(),
                [[2]],
                num_beams=3,
                num_groups=3,
                diversity_penalty=0.8,
                max_new_tokens=6,
            )
            assert sorted(tokens[:5] for tokens in result.to_lists()[0]) == sorted(outputs)


class TestRequiredPhrases:
    def test_a_wide_beam_finds_exactly_the_outputs_that_contain_them(self):
        phrases = [[1, 1, 2], [2, 1]]
        for seed in range(5):
            table = Table.random(seed, vocab=3)
            result = jb.beam_search(
                table.model(),
                [[2]],
                num_beams=64,
                max_new_tokens=5,
                eos_id=0,
                required_phrases=[phrases],
            )
            valid = {
                x: total / len(x)
                for x, total in table.everything([2], 5, eos=0).items()
                if all(contains(x, phrase) for phrase in phrases)
            }
            assert_ranked(result, ranking(valid))

    def test_a_narrow_beam_meets_more_phrases_than_it_has_slots_or_gives_nothing(self):
        phrases = [
            [[2, 3], [4], [5, 5], [6, 2, 6]],
            [[2, 3, 4], [4, 3, 2], [5, 6, 5], [6, 6, 6]],
            [],
        ]
        for seed in range(10):
            table = Table.random(seed)
            result = jb.beam_search(
                table.model(3, eos_id=1),
                [[2]] * 3,
                num_beams=2,
                max_new_tokens=8,
                required_phrases=phrases,
            )
            possible, impossible, free = result.to_lists()
            assert possible
            assert all(contains(tokens, phrase) for tokens in possible for phrase in phrases[0])
            assert impossible == []
            assert free == [
                tokens
                for tokens, _ in plain_beam_search(
                    table, [2], num_beams=2, limit=8, eos=[1], alpha=1
                )
            ]


def test_temperature_does_not_compound_in_beam_sampling():
    model = by_step([[0.5, 0.3, 0.2]])
    result = jb.beam_search(
        model,
        [[0]],
        num_beams=2,
        max_new_tokens=200,
        prng_key=jax.random.key(0),
        processors=[processors.temperature(0.2)],
    )
    assert (result.scores > np.log(0.2) / 0.2).all()
