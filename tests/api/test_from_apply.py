"""Models that take their cache as an argument give the results of their own forward pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxbeam as jb
from tests import explicit
from tests.explicit import CONTEXT, VOCAB, counting_cache, stacked_apply, stacked_cache

PARAMS = explicit.parameters()
PROMPTS = [[2, 3, 4, 5, 2, 0, 6], [3], [0, 0, 4]]
FORMS = {
    "stacked": (stacked_apply, stacked_cache),
    "counting": (explicit.counting_apply, counting_cache),
    "maskless": (explicit.maskless_apply, counting_cache),
}
slow = pytest.mark.slow
forward = jax.jit(explicit.forward)


def model_of(form="stacked", **keywords):
    return jb.from_apply(*map(Partial, FORMS[form]), PARAMS, **keywords)


def assert_exact(result, prompts, sources=None):
    """Each token's log-probability is that of the forward pass on its unpadded example."""
    for b, (prompt, outputs) in enumerate(zip(prompts, result.to_lists(), strict=True)):
        assert outputs
        for n, output in enumerate(outputs):
            tokens = np.int32([(prompt + output + [0] * CONTEXT)[:CONTEXT]])
            log_probs = jax.nn.log_softmax(forward(PARAMS, tokens, sources and sources[b]))
            expected = np.asarray(log_probs)[0, len(prompt) - 1 + np.arange(len(output)), output]
            actual = np.asarray(result.token_log_probs)[b, n, : len(output)]
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "form", ["stacked", *(pytest.param(x, marks=slow) for x in ("counting", "maskless"))]
)
def test_ragged_prompts_give_the_forward_pass(form):
    assert_exact(jb.beam_search(model_of(form), PROMPTS, num_beams=3, max_new_tokens=5), PROMPTS)


@slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("keywords", [{}, {"batch_size": 3}, {"num_beams": 6}])
def test_a_large_batch_whose_examples_end_at_different_times(form, keywords):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCAB, size=n).tolist() for n in [1, 20, *rng.integers(1, 21, 38)]]
    result = jb.beam_search(model_of(form, eos_id=1), prompts, max_new_tokens=9, **keywords)
    assert_exact(result, prompts)


@pytest.mark.parametrize("lengths", [pytest.param((9, 2), marks=slow), (30, 1, 17)])
def test_ragged_prompts_are_read_in_one_call(lengths):
    seen = []

    def apply(params, cache, step):
        jax.debug.callback(lambda tokens: seen.append(tokens.shape), step.tokens)
        return step.mask[..., :VOCAB] * 1.0, cache

    model = jb.from_apply(apply, lambda *_: {}, None)
    search = functools.partial(jb.beam_search, num_beams=2, max_new_tokens=3)
    jax.block_until_ready(jax.jit(lambda: search(model, [[2] * n for n in lengths]))())
    jax.effects_barrier()
    # Short prompts also give the first token. Of long ones, the last token is the first step's.
    batch, longest = len(lengths), max(lengths)
    steps = 2 if batch == 2 else 3
    assert seen == [(batch, longest + 2 - steps)] + [(2 * batch, 1)] * steps


@slow
def test_a_step_describes_left_padding():
    steps = []

    def apply(params, cache, step):
        if not isinstance(step.index, jax.core.Tracer):
            steps.append(jax.tree.map(lambda x: np.int32(x).tolist(), step))
        return step.mask[..., :3] * 1.0, cache

    model = jb.from_apply(apply, lambda *_: {}, None)
    jb.greedy(model, [[1, 2], [2]], max_new_tokens=2, loop="python")
    first, second = steps
    assert (first.tokens, first.positions, first.index) == ([[1, 2], [0, 2]], [[0, 1], [0, 0]], 0)
    assert first.mask == [[[1, 0, 0, 0], [1, 1, 0, 0]], [[1, 0, 0, 0], [0, 1, 0, 0]]]
    assert first.real == [[1, 1], [0, 1]]
    assert (second.positions, second.index, second.source) == ([[2], [1]], 2, None)
    assert second.mask == [[[1, 1, 1, 0]], [[0, 1, 1, 0]]]


@slow
@pytest.mark.parametrize(("length", "limit"), [(17, 23), (33, 7), (3, 37)])
def test_a_search_that_fills_the_context_gets_no_longer_a_cache(length, limit):
    def init_cache(params, batch, length, source):
        assert length <= CONTEXT
        return stacked_cache(params, batch, length, source)

    prompts = [[2, 3, 4][: 1 + length % 3] * length, [5]]
    prompts[0] = prompts[0][:length]
    model = jb.from_apply(stacked_apply, init_cache, PARAMS, max_length=CONTEXT)
    assert_exact(jb.greedy(model, prompts, max_new_tokens=limit), prompts)


@slow
def test_sources_of_ids_and_of_floats():
    ids = [[2, 3, 4, 0, 5], [6]]
    encoded = [explicit.encode(PARAMS, np.int32([x]), np.ones((1, len(x)), bool)) for x in ids]
    translator = model_of(encode=explicit.encode, start_id=2, pad_id=-100)
    assert_exact(jb.beam_search(translator, ids, max_new_tokens=4), [[2], [2]], encoded)
    prompts = PROMPTS[:2]
    assert_exact(
        jb.beam_search(translator, prompts, source=ids, max_new_tokens=4), prompts, encoded
    )
    frames = np.float32(np.random.default_rng(0).normal(size=(2, 5, 3)))
    result = jb.beam_search(model_of(), prompts, source=frames, max_new_tokens=4)
    assert_exact(result, prompts, list(frames[:, None]))
    listener = model_of(encode=lambda params, source: source["frames"], start_id=2)
    scored = jb.score(listener, {"frames": frames}, [[3, 4], [5]])
    assert_exact(scored, [[2], [2]], list(frames[:, None]))


def _loop_body(model, **keywords):
    search = functools.partial(jb.beam_search, num_beams=2, max_new_tokens=3, **keywords)
    text = str(jax.make_jaxpr(lambda model: search(model, [[2]]))(model))
    before, body = text.split("body_jaxpr", 1)
    return before, body


def test_the_sources_keys_are_laid_out_before_the_loop():
    def apply(params, cache, step):
        keys = jnp.tanh(step.source)  # [rows, S, H, D]
        queries = params["layers"][0, :2].swapaxes(0, 1)[step.tokens % 4]  # [rows, t, H, D]
        return jnp.einsum("bthd,bshd->bhts", queries, keys).sum(1), cache

    model = jb.from_apply(apply, lambda *_: (), PARAMS)
    source = np.float32(np.random.default_rng(0).normal(size=(1, 11, 2, 4)))
    before, body = _loop_body(model, source=source)
    assert "f32[2,2,11,4] = transpose" in before
    assert "tanh" not in body
    logits = np.einsum("hd,shd->s", PARAMS["layers"][0, :2, 2], np.tanh(source[0]))
    result = jb.greedy(model, [[2]], source=source, max_new_tokens=1)
    np.testing.assert_allclose(result.scores[0, 0], jax.nn.log_softmax(logits).max(), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda fn: fn, pytest.param(jax.jit, marks=slow)])
def test_a_single_row_is_not_multiplied_by_a_transposed_copy(wrap):
    table = jnp.float32(np.random.default_rng(0).normal(size=(VOCAB, 11)))
    step = wrap(lambda ids, cache: (jnp.tanh(table[ids[:, 0]] + 1) @ table.T, cache))
    search = jax.jit(lambda: jb.greedy(jb.from_closure(step, ()), [[2]], max_new_tokens=1))
    assert "contracting_dims = [1] x [1]" in search.lower().as_text()
    expected = jax.nn.log_softmax(np.tanh(table[2] + 1) @ np.asarray(table).T).max()
    np.testing.assert_allclose(search().scores[0, 0], expected, atol=1e-5)


def test_what_no_step_changes_is_not_reordered():
    def init_cache(params, batch, length, source):
        return {"fixed": jnp.ones((5, batch, 13)), "moving": jnp.ones((5, batch, 17))}

    def apply(params, cache, step):
        cache["moving"] += step.real.sum()
        return (cache["fixed"][0, :, :3] * cache["moving"][0, :, :3])[:, None], cache

    lines = _loop_body(jb.from_apply(apply, init_cache, None))[1].splitlines()
    gathers = [x for x in lines if "= gather" in x]
    assert any(",17]" in x for x in gathers)
    assert not any(",13]" in x for x in gathers)


@slow
def test_functions_are_traced_again_but_compile_once(compiled):
    banned, calls = [0], []

    def apply(params, cache, step):
        calls.append(step.tokens.shape)
        logits, cache = stacked_apply(params, cache, step)
        return logits + jnp.asarray(np.where(np.arange(VOCAB) == banned[0], -np.inf, 0)), cache

    def search(prompts):
        model = jb.from_apply(apply, stacked_cache, PARAMS)
        return jb.greedy(model, prompts, max_new_tokens=5).to_lists()[0][0]

    banned[0] = search([[2, 3]])[0]
    compiled.clear()
    calls.clear()
    assert banned[0] not in search([[2, 3]])
    assert len(calls) == 2  # the prompt, and a step
    search([[2, 3, 4, 5, 6], [3]])
    assert compiled == []


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    """As in Equinox, its sizes, flags and functions are leaves."""

    table: jax.Array
    activation: object
    size: int
    flips: bool

    def __call__(self, tokens):
        logits = self.activation(self.table[tokens])[..., : self.size]
        return -logits if self.flips else logits


def _by_apply(module):
    return jb.from_apply(lambda m, cache, step: (m(step.tokens), cache), lambda *_: (), module)


def _by_closure(module):
    return jb.from_closure(Partial(lambda m, ids, cache: (m(ids[:, 0]), cache), module), ())


@pytest.mark.parametrize("adapt", [_by_closure, pytest.param(_by_apply, marks=slow)])
def test_a_module_with_leaves_that_are_not_arrays(adapt):
    for flips, expected in [(False, 2), (True, 0)]:
        model = adapt(Module(jnp.tile(jnp.arange(4.0), (4, 1)), jax.nn.relu, 3, flips))
        assert jb.greedy(model, [[1]], max_new_tokens=1).to_lists() == [[[expected]]]


def test_mistakes_are_named():
    def search(apply, init_cache=stacked_cache, **keywords):
        model = jb.from_apply(apply, init_cache, PARAMS, **keywords)
        jb.greedy(model, [[2, 3], [4], [5], [6]], max_new_tokens=2)

    with pytest.raises(TypeError, match=r"apply must return \(logits, cache\)"):
        search(lambda *args: stacked_apply(*args)[0])
    with pytest.raises(ValueError, match=r"logits \[rows, t, vocabulary\]"):
        search(lambda params, cache, step: (params["tokens"][step.tokens[:, -1]], cache))
    with pytest.raises(ValueError, match="give the search a source"):
        search(stacked_apply, encode=explicit.encode)
    with pytest.raises(TypeError, match="init_cache must be a function"):
        search(stacked_apply, {})
    with pytest.raises(ValueError, match="Allocate it whole in init_cache"):
        search(lambda params, cache, step: (step.mask * 1.0, step.index), lambda *_: None)
    with pytest.raises(ValueError, match="folds the batch into its axis 0"):
        search(lambda _, cache, step: (step.mask * 1.0, cache), lambda _, b, *__: jnp.ones(2 * b))
    # The engine sorts examples, so each would silently get another's row.
    of_each_example = jnp.ones((4, 1, VOCAB))
    with pytest.raises(TypeError, match="from the search's source"):
        search(lambda params, cache, step: (step.real[..., None] + of_each_example, cache))
