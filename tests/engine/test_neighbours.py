"""An example's result owes nothing to its neighbours, its padding or its place."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from tests import kinds, tiny
from tests.tables import Table, assert_same, by_step, row

KEY = jax.random.key(0)


class Counting(jb.processors.Processor):
    """Makes example i take the tokens first[i], first[i] + 1, and so on."""

    first: np.ndarray

    def init(self, context):
        return jnp.broadcast_to(self.first[:, None], context.history.shape[:2])

    def update(self, tokens, context):
        return context.state + 1

    def __call__(self, scores, context):
        return scores + 99 * jax.nn.one_hot(context.state, scores.shape[-1])


def test_a_processors_rows_are_the_callers_examples_even_in_a_queue(tiny_model):
    first = 10 * np.arange(1, 10, dtype=np.int32)
    bias, seen = 999 * np.eye(tiny.VOCAB, dtype=np.float32)[first + 100], []

    def at_start(scores, context):
        return scores + jnp.where(context.step[:, None, None] == 0, bias[:, None], 0)

    def declared(scores, context):
        seen.append(len(scores))
        return scores

    chain = [at_start, Counting(first), jb.processors.regroupable(declared)]
    prompts, limits = [[5] * (i + 1) for i in range(9)], [3, 1, 2] * 3
    result = jb.greedy(
        tiny_model("gpt2"), prompts, max_new_tokens=limits, processors=chain, batch_size=2
    )
    assert result.to_lists() == [
        [[x + 100, x + 1, x + 2][:n]] for x, n in zip(first, limits, strict=True)
    ]
    assert max(seen) == 2


def test_a_brevity_function_and_a_closure_keep_the_callers_rows():
    table, alphas = Table.random(), np.linspace(-1, 2, 40, dtype=np.float32)
    contexts, prompts = list(range(40)), [[2] * (1 + i % 3) for i in range(40)]
    result = jb.beam_search(
        table.model(contexts=contexts, eos_id=1),
        prompts,
        max_new_tokens=5,
        brevity_penalty=lambda length, raw_scores: raw_scores / length ** alphas[:, None],
    )
    for i in (0, 17, 39):
        model = table.model(contexts=[i], eos_id=1)
        assert_same(
            row(result, i),
            jb.beam_search(model, [prompts[i]], max_new_tokens=5, brevity_penalty=alphas[i]),
        )


def test_each_example_of_a_queued_closure_starts_from_its_own_cache():
    model = Table.random().model(contexts=[3, 9, 20], eos_id=1)
    settings = {"prompt": [[2], [2, 4], [2]], "max_new_tokens": 5}
    assert_same(jb.greedy(model, **settings, batch_size=1), jb.greedy(model, **settings))


def test_the_model_never_sees_pad_id(tiny_model):
    beam_aware = kinds.kinds(tiny_model)["beam-aware"].model(1)
    settings = {"prng_key": KEY, "num_decodes": 6, "max_new_tokens": 9}
    zero, negative = (jb.sample(beam_aware, [[2, 3]], pad_id=pad, **settings) for pad in (0, -100))
    assert zero.to_lists() == negative.to_lists()
    assert len(set(map(len, zero.to_lists()[0]))) > 1

    def lowest(ids, cache):
        return (
            jnp.tile(jnp.log(jnp.array([0, 0.5, 0.5])), (len(ids), 1)),
            cache,
            {"fed": ids.min() + 0 * ids[:, 0]},
        )

    model = jb.from_closure(lowest, {}, eos_id=1, pad_id=-100)
    result = jb.beam_search(model, [[2], [2, 2]], max_new_tokens=[1, 5])
    assert np.asarray(result.extras["fed"]).min() == 0, "which fills the steps past the end"


def test_nan_ends_one_sample_and_no_sibling_or_later_request(tiny_model):
    model = tiny_model("llama")
    settings = {
        "prng_key": KEY,
        "num_decodes": 4,
        "max_new_tokens": 6,
        "eos_id": (),
        "batch_size": 1,
    }
    prompts = [[5, 6], [7]]
    clean = jb.sample(model, prompts, **settings).to_lists()
    bad = clean[0][0][1]
    embedding = np.array(model.params["embedding"])
    embedding[bad] = np.nan
    result = jb.sample(
        model.replace(params=model.params | {"embedding": embedding}), prompts, **settings
    )
    assert result.to_lists() == [[*clean[0][1:], clean[0][0][:2]], clean[1]]
    assert (np.asarray(result.status) == jb.Status.NAN).sum() == 1


def test_a_shortlist_holds_no_neighbours_eos():
    model = by_step([[0.4, 0.3, 0.1, 0.1, 0.06, 0.04]])
    result = jb.greedy(model, [[1], [1]], max_new_tokens=2, shortlist=[3, 4], eos_id=[[5], [0]])
    assert result.to_lists() == [[[3, 3]], [[0]]]
    np.testing.assert_allclose(
        np.exp(result.token_log_probs[:, 0, 0]), [0.5, 0.4 / 0.56], rtol=1e-5
    )


@pytest.mark.parametrize("keywords", [{"prng_key": KEY}, {"required_phrases": [[[3, 4], [7]]] * 2}])
def test_the_number_of_candidates_is_each_examples_own(keywords):
    narrow, wide = np.int32([[0], [0]]), np.int32([[0, -1, -1, -1], [0, 5, 6, 8]])
    for seed in range(10):
        model = Table.random(seed, vocab=300).model(2)
        a, b = (
            jb.beam_search(model, [[1], [2]], num_beams=2, max_new_tokens=6, eos_id=eos, **keywords)
            for eos in (narrow, wide)
        )
        assert_same(row(a, 0), row(b, 0))


class Shifts(jb.CacheNode):
    """Its table has no batch axis, though it is as long as the batch, and it does not say so."""

    table: jax.Array  # [4]
    total: jax.Array  # [1, rows]

    def expand(self, num_beams, steps):
        return self.replace(total=jnp.repeat(self.total, num_beams, axis=1))


def shifted(ids, cache):
    total = cache.total + cache.table[ids[:, 0] % 4]
    return jax.nn.one_hot(total[0] % 7, 7), cache.replace(total=total)


class Shifting(jb.Model):
    def init_cache(self, batch, length, source):
        return Shifts(jnp.arange(1, 5), jnp.zeros((1, batch), int))

    def extend(self, tokens, cache):
        logits, cache = shifted(tokens, cache)
        return jb.Output(logits[:, None]), cache


def test_a_node_of_unknown_layout_is_never_cut_up():
    prompts, limits = [[i] for i in range(6)], [1, 5, 2, 4, 3, 5]
    closure = jb.from_closure(shifted, Shifting().init_cache(6, 0, None))
    expected = jb.greedy(closure, prompts, max_new_tokens=limits)
    assert_same(jb.greedy(Shifting(), prompts, max_new_tokens=limits, batch_size=4), expected)
    with pytest.raises(ValueError, match=r"Shifts cannot be split.*batch_axis"):
        jb.greedy(closure, prompts, max_new_tokens=limits, batch_size=4)


class Short(nn.Module):
    """Its table of positions is just long enough for the search, and it does not say so."""

    slices: bool
    decode: bool = False

    @nn.compact
    def __call__(self, tokens):
        table, steps = self.param("positions", nn.initializers.zeros, (6, 4)), tokens.shape[1]
        rows = table[:steps] if self.slices else jnp.take(table, jnp.arange(steps), axis=0)
        x = nn.Embed(7, 4)(tokens) + rows
        return nn.Dense(7)(jnp.tri(steps) @ x)


@pytest.mark.parametrize("slices", [True, False], ids=["raises", "gives NaN"])
def test_a_model_that_cannot_take_padding_gets_none(slices):
    module, tokens = Short(slices), np.int32([[2, 3]])
    variables = kinds.weights(jax.eval_shape(module.init, KEY, tokens))
    model, forward = jb.from_linen(module, variables), jax.jit(module.apply)
    events = []
    result = jb.greedy(model, tokens, max_new_tokens=4, callback=events.append)
    (output,) = result.to_lists()[0]
    assert [event.token for event in events] == output
    assert (
        np.asarray(forward(variables, np.int32([[2, 3, *output]])))[0, 1:5].argmax(1).tolist()
        == output
    )
    assert_same(jb.score(model, tokens, [output]), result, 1e-4)


def test_a_prime_number_of_samples_is_split_too(tiny_model):
    model, prompts = tiny_model("t5"), [[5, 6], [7]]
    result = jb.sample(model, prompts, prng_key=KEY, num_decodes=17, max_new_tokens=5, eos_id=())
    outputs = [output for example in result.to_lists() for output in example]
    forced = jb.score(model, [prompt for prompt in prompts for _ in range(17)], outputs)
    np.testing.assert_allclose(np.reshape(forced.scores, (2, 17)), result.scores, atol=1e-3)
