"""Constraints against enumeration."""

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from tests.tables import Table, assert_frequencies, assert_ranked, by_step, ranking


def test_choices_give_exactly_the_set_and_a_new_set_compiles_nothing(compiled):
    for seed in range(3):
        rng, table = np.random.default_rng(seed), Table.random(seed, vocab=300)
        # More first tokens than are read at once, and choices that begin with others.
        firsts = rng.permutation(np.arange(1, 300))[:140].tolist()
        seqs = {(x,) for x in firsts} | {
            (firsts[0], *rng.integers(1, 4, rng.integers(1, 4)).tolist()) for _ in range(20)
        }
        chain = [processors.choices(list(seqs))]
        result = jb.beam_search(
            table.model(eos_id=0),
            [[2]],
            num_beams=160,
            max_new_tokens=5,
            processors=chain,
            brevity_penalty=0,
        )
        assert_ranked(
            result, ranking({(*seq, 0): sum(table.log_probs([2], [*seq, 0])) for seq in seqs})
        )
        assert not (seed and compiled)
        compiled.clear()


@pytest.mark.parametrize(
    "rule", [rules.transformers(), rules.ctranslate2(), rules.in_beam(), rules.axlearn()]
)
def test_too_few_allowed_outputs_leave_empty_slots(rule):
    bias = np.float32([[0] * 7, [-np.inf] * 7])
    chain = [
        processors.choices([[[2, 3], [4]], [[5]]], per_example=True),
        processors.logit_bias(bias),
    ]
    result = jb.beam_search(
        Table.random().model(2, eos_id=1),
        [[2], [2]],
        num_beams=5,
        max_new_tokens=4,
        processors=chain,
        rule=rule,
    )
    assert list(map(sorted, result.to_lists())) == [[[2, 3, 1], [4, 1]], []]
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(result))


def test_a_prefix_that_leaves_the_set_gives_nothing():
    chain = [processors.choices([[2, 3], [4, 5]])]
    result = jb.greedy(
        Table.random().model(2, eos_id=1),
        [[2], [2]],
        max_new_tokens=4,
        forced_prefix=[[4], [3]],
        processors=chain,
    )
    assert result.to_lists() == [[[4, 5, 1]], []]


def test_sampling_from_choices_renormalises_at_each_step():
    chain, model = [processors.choices([[1], [1, 2], [2]])], by_step([[0.2, 0.5, 0.3]], eos_id=0)
    result = jb.sample(
        model,
        [[0]],
        prng_key=jax.random.key(0),
        num_decodes=2000,
        max_new_tokens=3,
        processors=chain,
    )
    expected = {(1, 0): 5 / 8 * 2 / 5, (1, 2, 0): 5 / 8 * 3 / 5, (2, 0): 3 / 8}
    assert_frequencies(list(map(tuple, result.to_lists()[0])), expected)


def test_an_automaton_gives_exactly_its_words_even_at_the_limit():
    for seed in range(10):
        rng, table = np.random.default_rng(seed), Table.random(seed, vocab=4)
        transitions, accepting = rng.integers(-1, 4, (4, 4)), np.array([False, False, True, False])
        transitions[0, 1], transitions[1, 2] = 1, 2

        def accepts(output, transitions=transitions):
            state = 0
            for token in filter(None, output):
                state = transitions[state, token] if state >= 0 else -1
            return state == 2

        transitions[:, 0] = -1
        chain = [processors.automaton(transitions, accepting)]
        result = jb.beam_search(
            table.model(eos_id=0),
            [[2]],
            num_beams=128,
            max_new_tokens=4,
            processors=chain,
            brevity_penalty=0,
        )
        assert_ranked(
            result,
            ranking(
                {x: total for x, total in table.everything([2], 4, eos=0).items() if accepts(x)}
            ),
        )


@pytest.mark.parametrize("rule", [rules.transformers(), rules.ctranslate2()])
def test_boosting_pays_for_whole_phrases_and_takes_back_the_rest(rule):
    phrases, bonus, table = [(1, 1, 2), (1, 2), (2, 2)], [0.5, 1.0, 0.3], Table.random(vocab=3)

    def earned(output):
        starts = range(len(output))
        return sum(
            b * len(p) * (output[i : i + len(p)] == p)
            for p, b in zip(phrases, bonus, strict=True)
            for i in starts
        )

    chain = [processors.boost_phrases(phrases, bonus)]
    result = jb.beam_search(
        table.model(eos_id=0), [[2]], num_beams=64, max_new_tokens=5, processors=chain, rule=rule
    )
    assert_ranked(
        result,
        ranking(
            {
                x: (total + earned(x)) / len(x)
                for x, total in table.everything([2], 5, eos=0).items()
            }
        ),
    )


def test_boosting_carries_an_unlikely_phrase_through_a_narrow_beam():
    chain = [processors.boost_phrases([[2, 3, 2]], 2.5)]
    result = jb.beam_search(
        by_step([[0.05, 0.75, 0.1, 0.1]]), [[0]], num_beams=1, max_new_tokens=3, processors=chain
    )
    assert result.to_lists() == [[[2, 3, 2]]]
