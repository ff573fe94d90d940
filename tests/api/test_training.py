"""`score` takes a search's hypotheses, and has the gradient of the model's forward pass."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxbeam as jb
from tests import explicit, kinds
from tests.kinds import EOS, VOCAB, Attending
from tests.tables import Table

PROMPTS = [[2, 3, 4, 5], [3]]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def kind(tiny_model):
    return kinds.kinds(tiny_model).__getitem__


@pytest.mark.parametrize(
    "name",
    [
        "closure",
        *(
            pytest.param(name, marks=slow)
            for name in ("function", "linen", "beam-aware", "explicit", "own", "gpt2", "t5")
        ),
    ],
)
@pytest.mark.parametrize("num_beams", [3, pytest.param(19, marks=slow)])
def test_a_results_hypotheses_get_the_log_probabilities_of_their_search(kind, name, num_beams):
    model, keywords = kind(name).model(2), {"source": kind(name).source(PROMPTS), "pad_id": -100}
    found = jb.beam_search(
        model, PROMPTS, num_beams=num_beams, max_new_tokens=[20, 3], brevity_penalty=0, **keywords
    )
    scored = jb.score(model, PROMPTS, found, **keywords)
    kinds.assert_agree(kinds.by_example(scored), kinds.by_example(found))
    np.testing.assert_array_equal(scored.tokens, found.tokens)


def test_an_empty_slot_stays_empty_and_has_no_gradient():
    table, only_two = Table.random(), jb.processors.choices([[2], [3, 4]])

    def risk(arrays):
        model = table.model(2, eos_id=EOS).replace(tokens_to_scores=Partial(step, arrays))
        found = jb.beam_search(model, PROMPTS, num_beams=3, max_new_tokens=4, processors=[only_two])
        scored = jb.score(model, PROMPTS, found)
        return (jax.nn.softmax(scored.scores) * found.lengths).sum(), scored

    step = table.model().tokens_to_scores.func
    gradient, scored = jax.jit(jax.grad(risk, has_aux=True))(table.arrays)
    assert scored.status.tolist() == [[jb.Status.EOS, jb.Status.EOS, jb.Status.EMPTY]] * 2
    assert scored.scores[:, 2].tolist() == [-np.inf] * 2
    assert all(np.isfinite(x).all() and x.any() for x in gradient)


def test_a_searchs_own_scores_refuse_a_gradient_rather_than_give_zero():
    def total(table):
        model = jb.from_closure(lambda ids, cache: (table[ids[:, 0]], cache), ())
        return jb.beam_search(model, [[1]], num_beams=2, max_new_tokens=2).scores.sum()

    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.eval_shape(jax.grad(total), SQUARE)


def _recurrent(weights, ids, state):
    state = jnp.tanh(state + jnp.asarray(weights)[ids[:, 0]])
    return state, state


def _recurrent_forward(weights, tokens):
    start = jnp.zeros((len(tokens), VOCAB))
    step = functools.partial(_recurrent, weights)
    return jax.lax.scan(lambda x, ids: step(ids, x), start, tokens.T[..., None])[1].swapaxes(0, 1)


def _last_logits(weights, tokens, lengths):
    return _recurrent_forward(weights, tokens)[jnp.arange(len(tokens)), lengths - 1]


def _linen(attention):
    module = Attending(attention)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 2), np.int32))
    return kinds.weights(shapes), functools.partial(jb.from_linen, module), module.apply


def _explicit(apply, init_cache):
    return (
        explicit.parameters(),
        functools.partial(jb.from_apply, apply, init_cache),
        explicit.forward,
    )


SQUARE = np.float32(np.random.default_rng(0).normal(size=(VOCAB, VOCAB)))
TRAINABLE = {
    "closure": lambda: (
        SQUARE,
        lambda w: jb.from_closure(lambda *x: _recurrent(w, *x), jnp.zeros((2, VOCAB))),
        _recurrent_forward,
    ),
    "function": lambda: (
        SQUARE,
        lambda w: jb.from_function(Partial(_last_logits, w)),
        _recurrent_forward,
    ),
    "linen": lambda: _linen(nn.MultiHeadDotProductAttention),
    "beam-aware": lambda: _linen(jb.linen.MultiHeadDotProductAttention),
    "explicit": lambda: _explicit(explicit.stacked_apply, explicit.stacked_cache),
    "maskless": lambda: _explicit(explicit.maskless_apply, explicit.counting_cache),
}


@slow
@pytest.mark.parametrize("name", TRAINABLE)
def test_the_gradient_is_that_of_the_forward_pass(name):
    weights, adapt, forward = TRAINABLE[name]()
    search = functools.partial(jb.beam_search, num_beams=2, max_new_tokens=4, eos_id=EOS)
    outputs, shares = search(adapt(weights), PROMPTS).to_lists(), np.float32([[1, 2], [3, -1]])

    def through_score(weights):
        model = adapt(weights)
        return (jb.score(model, PROMPTS, search(model, PROMPTS)).scores * shares).sum()

    def through_forward(weights):
        total = 0
        for b, n in np.ndindex(shares.shape):
            prompt, output = PROMPTS[b], outputs[b][n]
            log_probs = jax.nn.log_softmax(forward(weights, jnp.int32([prompt + output])))[0]
            total += (
                shares[b, n] * log_probs[len(prompt) - 1 + np.arange(len(output)), output].sum()
            )
        return total

    actual, expected = (jax.jit(jax.grad(fn))(weights) for fn in (through_score, through_forward))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4), actual, expected)


@slow
@pytest.mark.parametrize("name", ["gpt2", "t5", "llama"])
def test_a_built_in_models_gradient_predicts_the_change_of_its_scores(tiny_model, name):
    model = jax.tree.map(lambda x: x.astype("float32"), tiny_model(name))
    found = jb.beam_search(model, PROMPTS, num_beams=2, max_new_tokens=5)
    total = jax.jit(jax.value_and_grad(lambda model: jb.score(model, PROMPTS, found).scores.sum()))
    gradient = total(model)[1]
    norm = sum(float((x**2).sum()) for x in jax.tree.leaves(gradient)) ** 0.5
    up, down = (
        total(jax.tree.map(lambda x, g, by=by: x + by * g / norm, model, gradient))[0]
        for by in (1e-3, -1e-3)
    )
    assert (up - down) / 2e-3 == pytest.approx(norm, rel=0.02)
