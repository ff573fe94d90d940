"""Dead ends, limits and the order of processors."""

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from jaxbeam.core import checks
from tests.tables import Table, assert_same, by_step

FLAT = by_step([[1 / 6] * 6])


def streamed(search, *args, **keywords):
    updates = list(search.stream(*args, **keywords))
    return [token for update in updates for token in update.tokens[0]], updates[-1].result


def test_a_dead_end_keeps_what_was_streamed_and_says_why():
    settings = {"max_new_tokens": 8, "processors": [processors.no_repeat_ngram(1)]}
    tokens, result = streamed(jb.greedy, FLAT, [[1]], **settings)
    assert result.to_lists() == [[tokens]] == [[[0, 2, 3, 4, 5]]]
    assert (result.status[0, 0], result.scores[0, 0]) == (jb.Status.DEAD_END, -np.inf)
    assert_same(jb.greedy(FLAT, [[1]], **settings), result)


def test_beams_that_all_meet_a_dead_end_leave_the_best_one():
    model = by_step([[0, 1, 0], [0, 0.3, 0.7], [0, 0, 0]])
    tokens, result = streamed(jb.beam_search, model, [[1]], max_new_tokens=5)
    assert result.to_lists() == [[tokens]] == [[[1, 2]]]
    assert result.status.tolist() == [[jb.Status.DEAD_END, *[jb.Status.EMPTY] * 3]]


@pytest.mark.parametrize(
    "keywords",
    [
        {"required_phrases": [[[2]]]},
        {"rule": rules.axlearn()},
        {"processors": [processors.choices([[1, 1, 1]]), processors.no_repeat_ngram(2)]},
    ],
)
def test_a_search_that_may_leave_no_result_streams_nothing_until_it_has_one(keywords):
    model = by_step([[0, 1, 0]], eos_id=0)
    tokens, result = streamed(jb.beam_search, model, [[2]], max_new_tokens=5, **keywords)
    assert (tokens, result.to_lists()) == ([], [[]])


def test_a_constraint_that_the_model_blocks_gives_no_result_unless_some_was_streamed():
    model, chain = by_step([[0, 1, 0]], eos_id=0), [processors.choices([[1, 1, 2]])]
    assert jb.greedy(model, [[2]], max_new_tokens=5, processors=chain).to_lists() == [[]]
    tokens, result = streamed(jb.greedy, model, [[2]], max_new_tokens=5, processors=chain)
    assert (tokens, result.to_lists()) == ([1, 1], [[[1, 1]]])
    assert result.status[0, 0] == jb.Status.DEAD_END


def test_each_example_gets_only_the_choices_that_fit_its_limit():
    chain = [processors.choices([[1, 2, 3, 4], [5]])]
    result = jb.greedy(FLAT, [[1]] * 3, max_new_tokens=[2, 4, 6], eos_id=0, processors=chain)
    assert result.to_lists() == [[[5, 0]], [[1, 2, 3, 4]], [[1, 2, 3, 4, 0]]]


def test_one_beam_is_greedy_with_processors_too():
    settings = {"max_new_tokens": 9, "processors": [processors.repetition_penalty(1.7)]}
    for seed in range(10):
        arguments = (Table.random(seed).model(eos_id=1), [[2, 3]])
        expected = jb.greedy(*arguments, **settings).to_lists()
        for rule in (rules.transformers(), rules.transformers("never")):
            assert (
                jb.beam_search(*arguments, num_beams=1, rule=rule, **settings).to_lists()
                == expected
            )


@pytest.mark.parametrize("rule", [rules.transformers(), rules.ctranslate2()])
def test_processors_apply_in_the_order_given(rule):
    chain = [processors.boost_phrases([[2]], 5.0), processors.top_k(1)]
    model = by_step([[0.5, 0.3, 0.2]])
    result = jb.beam_search(
        model, [[1]], num_beams=2, max_new_tokens=1, processors=chain, rule=rule
    )
    assert result.to_lists() == [[[2]]]


def test_a_forced_prefix_may_be_padded_on_either_side():
    prefix = np.int32([[-1, 4, 5], [3, -1, -1]])
    result = jb.greedy(FLAT, [[1], [1]], max_new_tokens=3, forced_prefix=prefix)
    assert result.to_lists() == [[[4, 5, 0]], [[3, 0, 0]]]
    traced = jax.jit(lambda prefix: checks.id_table("forced_prefix", prefix))(prefix)
    assert traced.tolist() == [[4, 5, -1], [3, -1, -1]]
