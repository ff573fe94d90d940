"""What every strategy, rule and way of steering promises."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxbeam as jb
from jaxbeam import processors, rules
from tests.tables import Table, assert_same, row, table_step, with_x64

EOS, LIMIT, BANNED = 1, 8, 6
PROMPTS = [[2, 3, 4, 5, 2], [3], [EOS, 0, 4]]
PHRASES = [[[3, 4], [5]], [[5], [2, 2]], [[4, 4], [4]]]
EVEN = np.int32([[1, -1, 1, 1, 1, 1, 1], [0, -1, 0, 0, 0, 0, 0]]), np.array([True, False])


@dataclasses.dataclass(frozen=True)
class Member:
    search: object
    keywords: object = lambda rows: {}
    true_log_probs: bool = True
    alpha: float | None = 0.0  # scores are total / length^alpha, unless None


def beams(keywords=lambda rows: {}, **facts):
    return Member(
        jb.beam_search, lambda rows: {"num_beams": 4} | keywords(rows), **{"alpha": 1.0} | facts
    )


def with_key(**keywords):
    return lambda rows: {"prng_key": jax.random.key(len(PROMPTS)), **keywords}


MEMBERS = {
    "transformers": beams(),
    "ctranslate2": beams(lambda rows: {"rule": rules.ctranslate2(1.5), "num_decodes": 5}),
    "axlearn": beams(lambda rows: {"rule": rules.axlearn()}, alpha=None),
    "flax": beams(lambda rows: {"rule": rules.flax()}, alpha=None),
    "in_beam": beams(lambda rows: {"rule": rules.in_beam()}, alpha=None),
    "beam sampling": beams(with_key()),
    "diverse": beams(lambda rows: {"num_groups": 2, "diversity_penalty": 0.7}),
    "required": beams(lambda rows: {"required_phrases": [PHRASES[i] for i in rows]}),
    "choices": beams(
        lambda rows: {"processors": [processors.choices([[2], [2, 3, 4], [5, 5], [4, BANNED]])]}
    ),
    "automaton": beams(lambda rows: {"processors": [processors.automaton(*EVEN)]}),
    "boost": beams(
        lambda rows: {"processors": [processors.boost_phrases([[3, 4]])]}, true_log_probs=False
    ),
    "greedy": Member(jb.greedy),
    "sample": Member(jb.sample, with_key(num_decodes=3)),
    "without replacement": Member(jb.sample, with_key(num_decodes=3, replace=False), alpha=None),
    "alternatives": Member(jb.alternatives, lambda rows: {"num_decodes": 3}),
    "alternatives with beams": Member(
        jb.alternatives, lambda rows: {"num_decodes": 2, "num_beams": 2}, alpha=1.0
    ),
}
TRACES = []


def counting_step(tables, ids, cache):
    TRACES.append(None)
    logits, cache = table_step(tables, ids, cache)
    return logits, cache, {"fed": ids[:, 0]}


def banning_table(seed):
    table = Table.random(seed)
    table.by_token[:, BANNED] = -np.inf
    return table


def arguments(name, rows, seed=0, left=False):
    """Always three examples of one width, so that each member compiles once."""
    table, ids = banning_table(seed), np.zeros((3, 6), np.int32)
    mask = np.zeros(ids.shape, bool)
    for slot, index in enumerate(rows):
        where = slice(-len(PROMPTS[index]), None) if left else slice(len(PROMPTS[index]))
        ids[slot, where], mask[slot, where] = PROMPTS[index], True
    model = jb.from_closure(Partial(counting_step, table.arrays), table.cache([0] * 3), eos_id=EOS)
    return (model, ids), {
        "prompt_mask": mask,
        "max_new_tokens": LIMIT,
        **MEMBERS[name].keywords(rows),
    }


@functools.cache
def decode(name, rows=(0, 1, 2), **variation):
    args, keywords = arguments(name, rows, **variation)
    return jax.device_get(MEMBERS[name].search(*args, **keywords))


@pytest.mark.parametrize("name", MEMBERS)
class TestEveryMember:
    def test_a_result_does_not_depend_on_neighbours_order_or_padding(self, name):
        together = decode(name)
        shuffled = decode(name, (2, 0, 1), left=True)
        for index in range(3):
            assert_same(row(shuffled, (index + 1) % 3), row(together, index))
            # Beside copies of itself, an example takes exactly the steps that it would alone.
            assert_same(row(decode(name, (index,) * 3), 0), row(together, index))

    def test_token_scores_are_the_models_and_add_up(self, name):
        result, member, table = decode(name), MEMBERS[name], banning_table(0)
        for b, outputs in enumerate(result.to_lists()):
            assert outputs
            for n, tokens in enumerate(outputs):
                log_probs = result.token_log_probs[b, n]
                if member.true_log_probs:
                    np.testing.assert_allclose(
                        log_probs[: len(tokens)], table.log_probs(PROMPTS[b], tokens), atol=1e-5
                    )
                if member.alpha is not None:
                    assert log_probs.sum() / len(tokens) ** member.alpha == pytest.approx(
                        result.scores[b, n], abs=1e-5
                    )
                assert not log_probs[len(tokens) :].any()
                assert not result.tokens[b, n, len(tokens) :].any()
                assert result.extras["fed"][b, n, : len(tokens)].tolist() == [
                    PROMPTS[b][-1],
                    *tokens[:-1],
                ]
                assert result.status[b, n] == (
                    jb.Status.EOS if tokens[-1] == EOS else jb.Status.LENGTH
                )

    def test_minus_infinity_bans_a_token_and_gives_no_nan(self, name):
        result = decode(name)
        assert not any(np.isnan(x).any() for x in jax.tree.leaves(result))
        assert BANNED not in result.tokens
        assert np.array_equal(result.scores == -np.inf, result.status == jb.Status.EMPTY)

    def test_new_values_are_not_traced_again(self, name):
        before = decode(name)
        args, keywords = arguments(name, (1, 1, 0), seed=1)
        keywords |= {"min_new_tokens": 1, "eos_id": 0, "pad_id": 3}
        if "prng_key" in keywords:
            keywords["prng_key"] = jax.random.key(7)
        traces = len(TRACES)
        after = MEMBERS[name].search(*args, **keywords)
        assert len(TRACES) == traces
        assert after.to_lists() != before.to_lists()

    def test_streaming_retracts_nothing_and_ends_with_the_same_result(self, name):
        args, keywords = arguments(name, (0, 1, 2))
        updates = list(MEMBERS[name].search.stream(*args, **keywords))
        assert_same(updates[-1].result, decode(name))
        assert all(update.result is None for update in updates[:-1])
        for b, outputs in enumerate(decode(name).to_lists()):
            assert [token for update in updates for token in update.tokens[b]] == outputs[0]

    def test_nan_ends_its_example_alone(self, name):
        (_, ids), keywords = arguments(name, (0, 1, 2))
        table = banning_table(0)
        table.by_position[20:] = np.nan
        cache = table.cache([0] * 3) | {"position": np.int32([0, 20, 0])}
        result = MEMBERS[name].search(
            jb.from_closure(Partial(counting_step, table.arrays), cache, eos_id=EOS),
            ids,
            **keywords,
        )
        assert (result.status[1] == jb.Status.NAN).all()
        assert (result.scores[1] == -np.inf).all()
        assert_same(row(result, 2), row(decode(name), 2))

    @pytest.mark.slow
    def test_inside_jit_with_x64_and_strict_promotion_and_lowered_for_accelerators(self, name):
        (model, ids), keywords = arguments(name, (0, 1, 2))
        mask = keywords.pop("prompt_mask")
        search = jax.jit(
            lambda model, ids, mask: MEMBERS[name].search(model, ids, prompt_mask=mask, **keywords)
        )
        with with_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            result = search(model, ids, mask)
            exported = jax.export.export(search, platforms=["cuda", "tpu"])(model, ids, mask)
        assert_same(result, decode(name))
        assert (result.scores.dtype, result.tokens.dtype) == (jnp.float32, jnp.int32)
        assert "callback" not in exported.mlir_module()
