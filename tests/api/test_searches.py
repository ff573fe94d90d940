import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from tests.tables import Table, assert_ranked, assert_same, by_step, log_softmax, ranking, row

TABLE = Table.random()


def test_score_is_teacher_forcing():
    prompts, continuations = [[2, 3, 4], [5], [6, 6]], [[3, 1], [2, 2, 2, 4], []]
    result = jb.score(TABLE.model(3, eos_id=1), prompts, continuations)
    assert result.to_lists() == [[tokens] for tokens in continuations]
    assert result.status[:, 0].tolist() == [jb.Status.EOS, jb.Status.LENGTH, jb.Status.LENGTH]
    for b, pair in enumerate(zip(prompts, continuations, strict=True)):
        expected = TABLE.log_probs(*pair)
        np.testing.assert_allclose(
            result.token_log_probs[b, 0], expected + [0] * (4 - len(expected)), atol=1e-5
        )
        assert result.scores[b, 0] == pytest.approx(sum(expected), abs=1e-5)


def test_alternatives_with_beams_equal_a_search_from_each_first_token():
    model = TABLE.model(eos_id=1)
    result = jb.alternatives(
        model,
        [[2]],
        forced_prefix=[[4]],
        num_decodes=3,
        num_beams=3,
        max_new_tokens=7,
        brevity_penalty=0,
    )
    firsts = [token for token in np.argsort(-TABLE.logits([2, 4])).tolist() if token != 1][:3]
    searches = (
        jb.beam_search(
            model,
            [[2]],
            forced_prefix=[[4, token]],
            num_beams=3,
            max_new_tokens=7,
            brevity_penalty=0,
        )
        for token in firsts
    )
    assert result.to_lists()[0] == [search.to_lists()[0][0] for search in searches]


class TestCallback:
    def test_it_sees_each_token_and_stops_one_example(self):
        events = []

        def watch(event):
            events.append(event)
            return (event.example, event.step) == (1, 1)

        prompts = [[2, 3, 4], [5]]
        result = jb.greedy(TABLE.model(2), prompts, max_new_tokens=4, callback=watch)
        assert result.status[:, 0].tolist() == [jb.Status.LENGTH, jb.Status.CALLBACK]
        for b, (tokens,) in enumerate(result.to_lists()):
            own = [event for event in events if event.example == b]
            assert [event.token for event in own] == tokens
            np.testing.assert_allclose(
                [event.log_prob for event in own], TABLE.log_probs(prompts[b], tokens), atol=1e-5
            )
        assert [(e.example, e.step) for e in events if e.is_last] == [(0, 3)]
        assert result.lengths[:, 0].tolist() == [4, 2]

    def test_inside_jit_it_is_told_the_same(self):
        def run(model, events):
            def watch(event):
                events.append(event)
                return (event.example, event.step) == (1, 1)

            return jb.beam_search(model, [[2, 3], [5]], max_new_tokens=4, callback=watch)

        outside, inside = [], []
        assert_same(jax.jit(lambda x: run(x, inside))(TABLE.model(2)), run(TABLE.model(2), outside))
        assert [(x.example, x.step, x.token, x.parent, x.is_last) for x in inside] == [
            (x.example, x.step, x.token, x.parent, x.is_last) for x in outside
        ]

    def test_stopped_beams_are_the_results(self):
        stopped = jb.beam_search(
            TABLE.model(), [[2]], max_new_tokens=9, callback=lambda event: event.step == 2
        )
        assert (
            stopped.to_lists() == jb.beam_search(TABLE.model(), [[2]], max_new_tokens=3).to_lists()
        )
        assert (stopped.status == jb.Status.CALLBACK).all()


def test_a_stream_yields_before_the_end_and_works_only_when_asked():
    steps = []
    model = by_step([[0.98, 0.015, 0.005]] * 2 + [[0.4, 0.35, 0.25]])
    updates = jb.beam_search.stream(
        model,
        [[0]],
        num_beams=2,
        max_new_tokens=50,
        callback=lambda event: steps.append(event.step),
    )
    first = next(updates)
    updates.close()
    assert (first.tokens, first.result) == ([[0]], None)
    jax.effects_barrier()
    assert max(steps) <= 2, "the token was certain after step 1, and one more may be under way"


class TestEnsemble:
    def test_against_enumeration(self):
        first, second = Table.random(0, vocab=3), Table.random(1, vocab=3)
        for average in (False, True):

            def log_prob(output, i, average=average):
                a, b = (log_softmax(table.logits([2, 1, *output[:i]])) for table in (first, second))
                return log_softmax(
                    np.log(0.7 * np.exp(a) + 0.4 * np.exp(b)) if average else 0.7 * a + 0.4 * b
                )[output[i]]

            model = jb.ensemble(
                [first.model(eos_id=0), second.model()], [0.7, 0.4], average_probabilities=average
            )
            result = jb.beam_search(
                model, [[2, 1]], num_beams=16, max_new_tokens=3, brevity_penalty=0
            )
            assert_ranked(
                result,
                ranking(
                    {
                        x: sum(log_prob(x, i) for i in range(len(x)))
                        for x in first.everything([2], 3, eos=0)
                    }
                ),
            )

    @pytest.mark.parametrize(
        "search",
        [jb.beam_search, jb.greedy, lambda *a, **k: jb.sample(*a, prng_key=jax.random.key(0), **k)],
    )
    def test_weight_zero_leaves_a_model_out_even_where_it_bans(self, search):
        alone, banning, prompts = (
            TABLE.model(2, eos_id=1),
            by_step([np.eye(7)[3]]),
            [[2, 3, 4], [5]],
        )
        assert_same(
            search(jb.ensemble([banning, alone], [0, 1]), prompts, max_new_tokens=5),
            search(alone, prompts, max_new_tokens=5),
        )

    def test_a_language_model_fuses_with_a_translator(self, tiny_model):
        translator, language = tiny_model("t5"), tiny_model("gpt2")
        fused = jb.ensemble([translator, language], [1.0, 0.3])
        result = jb.beam_search(fused, [[5, 6, 7], [8]], num_beams=2, max_new_tokens=4)
        best = [outputs[0] for outputs in result.to_lists()]
        assert_same(
            jb.score(fused, [[5, 6, 7], [8]], best).token_log_probs[:, 0],
            result.token_log_probs[:, 0],
            1e-4,
        )
        firsts = [[token] for token in range(260)]
        a, b = (
            jb.score(model, [prompt] * 260, firsts).scores[:, 0]
            for model, prompt in [(translator, [8]), (language, [0])]
        )
        assert result.token_log_probs[1, 0, 0] == pytest.approx(
            log_softmax(np.asarray(a + 0.3 * b))[best[1][0]], abs=1e-4
        )


def test_a_loop_of_beam_steps_is_the_in_beam_search():
    model, width, limit = TABLE.model(), 3, 6
    cache, ids, scores = (
        TABLE.cache([0] * width),
        np.full((1, width), 2),
        np.float32([[0, -np.inf, -np.inf]]),
    )
    steps = []
    for _ in range(limit):
        logits, cache = model.tokens_to_scores(np.asarray(ids).T, cache)
        step = jb.beam_step(
            ids, scores, jax.nn.softmax(logits)[None], num_beams=width, eos_id=1, accumulated=False
        )
        cache, ids, scores = (
            {name: x[step.parents[0]] for name, x in cache.items()},
            step.tokens,
            step.scores,
        )
        steps.append(step)
    tokens = jb.backtrack(
        jnp.stack([step.tokens for step in steps]), jnp.stack([step.parents for step in steps])
    )
    result = jb.beam_search(
        model,
        [[2]],
        num_beams=width,
        max_new_tokens=limit,
        eos_id=1,
        pad_id=1,
        rule=jb.rules.in_beam(),
        brevity_penalty=0,
    )
    assert_same((tokens, scores), (result.tokens, result.scores))


def test_lists_may_be_arguments_of_jit():
    keywords = {
        "max_new_tokens": 5,
        "eos_id": [1, 4],
        "forced_prefix": [[], [3]],
        "min_new_tokens": [2, 0],
    }
    arguments = (TABLE.model(2), [[2, 3], [5]])
    jitted = jax.jit(jb.beam_search, static_argnames="max_new_tokens")
    assert_same(jitted(*arguments, **keywords), jb.beam_search(*arguments, **keywords))


def test_under_vmap():
    tables = [Table.random(seed) for seed in range(2)]
    models = jax.tree.map(lambda *x: np.stack(x), *(table.model(eos_id=1) for table in tables))
    prompts = np.int32([[[2, 3]], [[4, 5]]])
    mapped = jax.vmap(lambda model, ids: jb.beam_search(model, ids, max_new_tokens=6))(
        models, prompts
    )
    for i, table in enumerate(tables):
        assert_same(
            jax.tree.map(lambda x: x[0], row(mapped, i)),
            jb.beam_search(table.model(eos_id=1), prompts[i], max_new_tokens=6),
        )
