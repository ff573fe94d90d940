import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors
from tests.tables import Table, assert_same, by_step, contains, row

SCORES = np.float32([2, -1, 0.5, -3, 1])
NO = -np.inf


_call = jax.jit(lambda processor, *args: processor(*args))


def apply(processor, scores=SCORES):
    """The prompt is [3, 0], the output so far [1, 0, 1], and the padding 4."""
    history, none = jnp.int32([[[3, 0, 1, 0, 1, 4, 4]]]), jnp.zeros((1, 1, 0), jnp.int32)
    lengths, step, limit, zero = jnp.int32([[5], [3], [5], [0]])
    context = processors.Context(history, lengths, step, limit, zero, none[0], none, zero)
    return np.asarray(_call(processor, scores[None, None], context))[0, 0]


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (processors.repetition_penalty(2), [1, -2, 0.5, -6, 1]),
        (processors.repetition_penalty(2, include_prompt=False), [1, -2, 0.5, -3, 1]),
        (processors.presence_penalty(1), [1, -2, 0.5, -4, 1]),
        (processors.frequency_penalty(1), [0, -3, 0.5, -4, 1]),
        (processors.no_repeat_ngram(1), [NO, NO, 0.5, NO, 1]),
        (processors.no_repeat_ngram(3), [NO, -1, 0.5, -3, 1]),
        (processors.no_repeat_ngram(3, include_prompt=False), SCORES),
        (processors.no_repeat_ngram(9), SCORES),
        (processors.no_repeat_ngram(100_000), SCORES),
        (processors.suppress_tokens([0, 2]), [NO, -1, NO, -3, 1]),
        (processors.suppress_tokens([0], at_start=True), SCORES),
        (processors.suppress_sequences([[2], [0, 1, 4], [0, 3]]), [2, -1, NO, -3, NO]),
        (processors.logit_bias({1: 3, 4: NO}), [2, 2, 0.5, -3, NO]),
        (processors.logit_bias(np.arange(5)), [2, 0, 2.5, 0, 5]),
        (processors.top_k(9), SCORES),
        (processors.top_k(50257), SCORES),
        (processors.top_k([2]), [2, NO, NO, NO, 1]),
    ],
)
def test_each_processor_ignores_padding(processor, expected):
    np.testing.assert_array_equal(apply(processor), expected)


@pytest.mark.parametrize("p", [1e-8, 0.3, 0.9, 0.9999999, 1])
def test_top_p_keeps_the_smallest_set(p):
    scores = 3 * np.random.default_rng(0).normal(size=32000).astype(np.float32)
    kept = apply(processors.top_p(p), scores) > NO
    chances = np.exp(np.float64(scores)) / np.exp(np.float64(scores)).sum()
    assert kept[scores.argmax()]
    assert chances[kept].min() > chances[~kept].max(initial=0)
    assert chances[kept].sum() - chances[kept].min() - 1e-6 < p < chances[kept].sum() + 1e-6
    assert kept.all() or p < 1


def test_top_p_equals_a_stable_sort_however_many_tokens_tie():
    rng = np.random.default_rng(0)
    for _ in range(200):
        scores = rng.normal(size=3000) * rng.choice([0.01, 1, 5, 30])
        scores = np.float32(np.round(scores, rng.integers(0, 5)))
        scores[1:][rng.random(2999) < rng.choice([0, 0.5, 0.999])] = NO
        p = rng.uniform(0.01, 0.9999)
        kept, order = apply(processors.top_p(p), scores) > NO, np.argsort(-scores, kind="stable")
        assert kept[order[: kept.sum()]].all()
        chances = np.exp(np.float64(scores[order]) - scores.max())
        before, after = np.append(0, chances.cumsum() / chances.sum())[kept.sum() - 1 :][:2]
        assert before - 2e-6 < p < after + 2e-6


def test_ties_go_to_the_lower_id():
    level = np.zeros(4, np.float32)
    assert (
        apply(processors.top_p(0.5), level).tolist()
        == apply(processors.top_k(2), level).tolist()
        == [0, 0, NO, NO]
    )


def test_suppression_at_the_start_waits_for_the_prefix():
    chain = [processors.suppress_tokens([0], at_start=True)]
    result = jb.greedy(
        by_step([[0.6, 0.3, 0.1]]),
        [[2], [2]],
        max_new_tokens=3,
        forced_prefix=[[], [2]],
        processors=chain,
    )
    assert result.to_lists() == [[[1, 0, 0]], [[2, 1, 0]]]


class NoRepeats(processors.Processor):
    def init(self, context):
        return {"used": jnp.zeros((*context.history.shape[:2], 7), bool)}

    def update(self, tokens, context):
        return {"used": context.state["used"] | (tokens[..., None] == jnp.arange(7))}

    def __call__(self, scores, context):
        return jnp.where(context.state["used"], NO, scores)


def test_state_and_history_follow_the_beam():
    def as_function(scores, context):
        seen = context.tokens(include_prompt=False)[..., None] == jnp.arange(7)
        return jnp.where(seen.any(-2), NO, scores)

    for seed in range(5):
        stateful, stateless, built_in = (
            jb.beam_search(
                Table.random(seed).model(2), [[2, 3], [4]], max_new_tokens=6, processors=[processor]
            )
            for processor in (
                NoRepeats(),
                as_function,
                processors.no_repeat_ngram(1, include_prompt=False),
            )
        )
        assert all(len(set(tokens)) == 6 for outputs in stateful.to_lists() for tokens in outputs)
        assert_same(stateful, built_in)
        assert_same(stateless, built_in)


def test_settings_per_example_equal_each_example_alone_and_compile_once(compiled):
    table = Table.random()

    def decode(settings, prompts):
        temperature, repetition, presence, frequency, minimum, maximum, eos, bias = settings
        chain = [
            processors.logit_bias(bias),
            processors.repetition_penalty(repetition),
            processors.presence_penalty(presence),
            processors.frequency_penalty(frequency),
            processors.temperature(temperature),
        ]
        return jb.beam_search(
            table.model(len(prompts)),
            prompts,
            processors=chain,
            min_new_tokens=minimum,
            max_new_tokens=maximum,
            output_length=8,
            eos_id=eos,
        )

    for seed in range(3):
        rng, prompts = np.random.default_rng(seed), [[2, 3, 2], [4, 4, 4]]
        settings = [
            *rng.uniform(0.5, 2, (4, 2)),
            rng.integers(4, size=2),
            rng.integers(4, 9, 2),
            rng.integers(7, size=(2, 1)),
            rng.normal(size=(2, 7)),
        ]
        together = decode(settings, prompts)
        for b in range(2):
            assert_same(row(together, b), decode([x[b] for x in settings], prompts[b : b + 1]))
        assert not (seed and compiled)
        compiled.clear()


def test_similar_lists_and_values_of_k_share_a_program(compiled):
    for size in (1, 2):
        compiled.clear()
        phrases = [[2, 3, 4][: size + 1], [5]][:size]
        chain = [
            processors.suppress_tokens([0, 6][:size]),
            processors.suppress_sequences([[3] * (size + 1)] * size),
            processors.logit_bias(dict.fromkeys(range(size), 0.5)),
            processors.boost_phrases(phrases),
            processors.no_repeat_ngram(size + 2),
            processors.top_k(size + 3),
        ]
        result = jb.beam_search(
            Table.random().model(),
            [[2]],
            max_new_tokens=8,
            processors=chain,
            stop_sequences=[[1] * size] * size,
            required_phrases=[phrases[-1:] * size],
        )
        outputs = result.to_lists()[0]
        assert outputs
        assert all(contains(tokens, phrases[-1]) and 0 not in tokens for tokens in outputs)
    assert compiled == []


def test_padding_changes_no_penalty():
    chain = [processors.repetition_penalty(1.5), processors.no_repeat_ngram(2)]
    settings = {"max_new_tokens": 8, "processors": chain}
    model, ids = Table.random().model(), np.int32([[0, 0, 2, 3, 0, 0]])
    result = jb.beam_search(model, ids, prompt_mask=ids > 0, **settings)
    assert_same(result, jb.beam_search(model, [[2, 3]], **settings))
    for tokens in result.to_lists()[0]:
        history = [2, 3, *tokens]
        assert not any(contains(history[i + 1 :], history[i : i + 2]) for i in range(9))
