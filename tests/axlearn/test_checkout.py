"""Compares with axlearn's own layers, where a checkout of 34aed43 or later can be imported.

Its wheel is years older. Put the checkout on PYTHONPATH, in an environment with its JAX.
"""

import functools
import importlib.util
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb

pytestmark = pytest.mark.slow

SPEC = importlib.util.find_spec("axlearn")
if SPEC is None or not pathlib.Path(SPEC.submodule_search_locations[0], "common/kv_cache").is_dir():
    pytest.skip("there is no checkout of axlearn", allow_module_level=True)

from axlearn.common import attention, decoder, decoding, logit_modifiers, module  # noqa: E402
from axlearn.common.config import config_for_function  # noqa: E402

from benchmarks.axlearn_decoder import decoder_config  # noqa: E402

# As many examples as layers and heads, so that no shape tells the batch axis.
PREFIX, LENGTH, WIDTH, VOCAB = np.int32([[1, 0, 0, 0], [1, 5, 0, 3]]), 9, 8, 11
STACKS = [attention.StackedTransformerLayer, attention.RepeatedTransformerLayer]


def decoders(stack, cross=False):
    """Returns a decoder with axlearn's `DecodingLayer`, and one with ours."""
    config = decoder_config(stack, 2, WIDTH, 2, VOCAB, LENGTH, cross)
    ours = config.clone(decoding=jb.DecodingLayer.default_config())
    return config.instantiate(parent=None), ours.instantiate(parent=None)


def weights(layer, seed):
    """Returns weights large enough that the next token depends on all that came before."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(layer.initialize_parameters_recursively, jax.random.key(0))
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.6, x.shape), x.dtype), shapes)


def decode(layer, method, state, cross=False, **inputs):
    inputs = {"input_batch": {"prefix": PREFIX}, "max_sequence_length": LENGTH} | inputs
    if cross:
        rng = np.random.default_rng(0)
        inputs["cross_attention_data"] = jnp.float32(rng.normal(size=(2, 5, WIDTH)))
        inputs["cross_attention_logit_biases"] = jnp.float32(rng.normal(size=(2, LENGTH, 5)))
    key = jax.random.PRNGKey(0)
    return module.functional(layer, key, state, inputs, method=method, is_training=False)[0]


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours.sequences, theirs.sequences)
    name = "scores" if hasattr(theirs, "scores") else "token_scores"
    np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4)


@pytest.mark.parametrize("method", ["beam_search_decode", "sample_decode"])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_the_layer_gives_axlearns_results_for_each_set_of_weights(stack, cross, method, compiled):
    def run(layer, state, modifiers=jb.axlearn.logit_modifiers, functions=jb.axlearn.decoding):
        options = {"brevity_penalty": functions.brevity_penalty_fn(alpha=0.8)}
        if method == "sample_decode":
            options = {"logits_modifier": config_for_function(modifiers.top_k_logits).set(k=1)}
        return decode(layer, method, state, cross, num_decodes=3, **options)

    theirs, ours = decoders(stack, cross)
    reference = jax.jit(lambda state: run(theirs, state, logit_modifiers, decoding))
    for seed in range(2):
        state = weights(theirs, seed)
        expected = reference(state)
        assert_same(jax.jit(functools.partial(run, ours))(state), expected)
        compiled.clear()
        assert_same(run(ours, state), expected)
    assert not any("_program" in name for name in compiled)


@pytest.mark.parametrize("stack", STACKS)
def test_the_functions_serve_axlearns_own_layer(stack, monkeypatch):
    layer = decoders(stack)[0]
    state, greedy = weights(layer, 0), logit_modifiers.top_k_logits(1)
    stop = decoding.StopOnMaxLength(2)

    def run(state):
        options = {"logits_modifier": greedy, "stop_decoding_condition": stop}
        return (
            decode(layer, "beam_search_decode", state, num_decodes=3),
            decode(layer, "sample_decode", state, num_decodes=3, **options),
        )

    expected = run(state)
    monkeypatch.setattr(decoder, "beam_search_decode", jb.beam_search_decode)
    monkeypatch.setattr(decoder, "sample_decode", jb.sample_decode)
    for outputs in (run(state), jax.jit(run)(state)):
        for ours, theirs in zip(outputs, expected, strict=True):
            assert_same(ours, theirs)


def test_a_sample_has_axlearns_distribution():
    theirs, ours = decoders(attention.RepeatedTransformerLayer)
    options = {"max_sequence_length": 3, "logits_modifier": logit_modifiers.top_k_logits(3)}
    state = weights(theirs, 0)

    def counts(layer, examples, num_decodes):
        batch = {"prefix": np.ones((examples, 1), np.int32)}
        run = functools.partial(decode, layer, "sample_decode", num_decodes=num_decodes, **options)
        sequences = np.asarray(jax.jit(run)(state, input_batch=batch).sequences).reshape(-1, 3)
        return np.bincount(sequences @ VOCAB ** np.arange(3), minlength=VOCAB**3)

    # axlearn's samples of one example share their first token, so it gets one of each of many.
    expected, found = counts(theirs, 4000, 1), counts(ours, 1, 4000)
    assert np.count_nonzero(expected) > 10
    assert (abs(found - expected) <= 4 * np.sqrt(found + expected)).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.top_p_logits(jnp.array([0.15, 0.33, 0.62, 0.87])),
        lambda m: m.top_k_logits(2),
        lambda m: m.top_k_logits(9),
        lambda m: m.top_k_logits(1, break_ties="smallest_index"),
        lambda m: m.chain(config_for_function(m.scale_by).set(temperature=0.5), m.top_k_logits(3)),
    ],
)
def test_modifiers(make, dtype):
    logits = jnp.asarray(np.random.default_rng(0).integers(-3, 3, (4, 4, 4)), dtype)
    for given in (logits, logits[:, 0]):
        ours, theirs = make(jb.axlearn.logit_modifiers)(given), make(logit_modifiers)(given)
        np.testing.assert_array_equal(ours, theirs, strict=True)
