"""Decodes from small stand-ins for axlearn's modules, which keep the rules that the real ones have.

A module reads its weights from a global context, adds outputs to that context only once, and keeps
the states of repeated layers in a `VDict`. `test_checkout.py` uses the real ones.
"""

import dataclasses
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.axlearn import decoding, logit_modifiers

PREFIX, LENGTH, VOCAB, CONTEXTS = np.int32([[3, 0], [2, 4]]), 5, 7, []


class VDict(dict):
    pass


jax.tree_util.register_pytree_node(
    VDict, lambda node: ([dict(node)], None), lambda _, children: VDict(children[0])
)


@dataclasses.dataclass
class Config:
    make: object

    def instantiate(self, **keywords):
        return self.make(**keywords)


@pytest.fixture(autouse=True)
def _axlearn(monkeypatch):
    modules = {
        "utils": {"VDict": VDict},
        "config": {"InstantiableConfig": Config, "config_for_class": Config},
        "module": {
            "current_context": lambda: CONTEXTS[-1] if CONTEXTS else None,
            "new_output_collection": dict,
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"axlearn.common.{name}", types.SimpleNamespace(**members))


def functional(method, table):
    """Returns the method's outputs, and what it added to its context."""
    CONTEXTS.append(types.SimpleNamespace(table=table, output_collection={}))
    try:
        return method(), CONTEXTS[-1].output_collection
    finally:
        CONTEXTS.pop()


def logits_of(sums):
    context = CONTEXTS[-1]
    assert "sums" not in context.output_collection, "an output was added twice"
    context.output_collection["sums"] = sums
    return context.table[sums % VOCAB]


def step(ids, cache):
    """Two layers, as many as examples: one adds up the tokens, and one counts them."""
    sums = cache["layers"]["sums"] + jnp.stack([ids[:, 0], jnp.ones_like(ids[:, 0])])
    cache = cache | {"layers": VDict(cache["layers"], sums=sums)}
    return jax.nn.log_softmax(logits_of(sums[0] + 2 * sums[1])), cache


def read(ids, count):
    sums = jnp.stack([jnp.where(jnp.arange(LENGTH) < count[:, None], ids, 0).sum(1), count])
    nested = VDict(rows=jnp.zeros((2, 3, 2)), scalars=jnp.zeros((2, 3)), empty=VDict(none=None))
    return {"time_step": count, "layers": VDict(sums=sums, scalars=jnp.zeros(2), nested=nested)}


class Decoder:
    prng_key = jax.random.PRNGKey(0)

    def prefill_states(self, *, time_step, input_batch, **_):
        states = read(input_batch["input_ids"], time_step)
        sums = states["layers"]["sums"]
        return states, {"logits": logits_of(sums[0] + 2 * sums[1])[:, None]}

    def extend_step(self, *, cached_states, input_batch, **_):
        logits, states = step(input_batch["input_ids"], cached_states)
        return states, {"logits": logits[:, None]}


def new_table(seed):
    return jnp.float32(np.random.default_rng(seed).normal(0, 2, (VOCAB, VOCAB)))


def assert_scored_by(table, outputs):
    """Checks the tokens' scores against the table, and that samples took the likeliest."""
    log_probs = np.asarray(jax.nn.log_softmax(table))
    for example, beam in np.ndindex(outputs.sequences.shape[:2]):
        tokens = np.trim_zeros(np.r_[PREFIX[example, 0], outputs.sequences[example, beam]], "b")
        rows = log_probs[np.cumsum(tokens + 2)[:-1] % VOCAB]
        is_new = np.arange(len(rows)) >= np.count_nonzero(PREFIX[example]) - 1
        scores = rows[np.arange(len(rows)), tokens[1:]] * is_new
        if isinstance(outputs, decoding.SampleOutputs):
            np.testing.assert_array_equal(tokens[1:][is_new], rows.argmax(1)[is_new])
            found = outputs.token_scores[example, beam, : len(rows)]
            np.testing.assert_allclose(found, scores, atol=1e-5)
        else:
            assert outputs.scores[example, beam] == pytest.approx(scores.sum(), abs=1e-5)


def through_the_layer(method, **options):
    layer = jb.DecodingLayer.default_config().instantiate(decoder=Decoder())
    batch = {"input_batch": {"prefix": PREFIX}, "max_sequence_length": LENGTH, "num_decodes": 3}
    return lambda: getattr(layer, method)(**batch, **options)


def through_the_function(tokens_to_scores):
    inputs, time_step = np.pad(PREFIX, [(0, 0), (0, LENGTH - 2)]), jnp.array([0, 1])
    given = {"inputs": inputs, "time_step": time_step, "cache": read(inputs, time_step)}
    return lambda: jb.beam_search_decode(
        **given, tokens_to_scores=tokens_to_scores, eos_id=1, num_decodes=3
    )


GREEDY = Config(lambda: logit_modifiers.chain(Config(lambda: logit_modifiers.top_k_logits(1))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: through_the_layer("beam_search_decode"),
        lambda: through_the_layer("sample_decode", logits_modifier=GREEDY),
        lambda: through_the_function(step),
        lambda: through_the_function(jax.tree_util.Partial(step)),
    ],
    ids=["layer", "sampling layer", "closure", "partial"],
)
def test_each_call_sees_the_weights_of_its_context(make, compiled):
    method = make()
    for seed in range(2):
        table = new_table(seed)
        outputs, _ = jax.jit(lambda table: functional(method, table))(table)
        assert_scored_by(table, outputs)
        compiled.clear()
        assert_scored_by(table, functional(method, table)[0])
    assert compiled == []


def test_only_the_prefill_leaves_outputs_in_the_context():
    table = new_table(0)
    outputs, added = jax.jit(lambda x: functional(through_the_layer("beam_search_decode"), x))(
        table
    )
    assert_scored_by(table, outputs)
    assert added["sums"].tolist() == [0, 4]


def test_cache_axes_override_a_vdict():
    def count(ids, cache):
        return jax.nn.one_hot(cache["n"][0], 4) - 1, VDict(n=cache["n"] + 1)

    given = {"inputs": [[3, 0]], "time_step": [0], "cache": VDict(n=jnp.full((2, 1), 2))}
    outputs = jb.beam_search_decode(
        **given, tokens_to_scores=count, eos_id=1, num_decodes=2, cache_axes=1
    )
    assert outputs.live_sequences[0, 0].tolist() == [2, 3]
