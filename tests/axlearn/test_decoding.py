import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.axlearn import decoder, decoding, logit_modifiers
from tests.tables import assert_frequencies, assert_same

KEY, NO = jax.random.key(0), decoding.NEG_INF


def constant(chances):
    return lambda ids, cache: (jnp.tile(jnp.log(jnp.array(chances)), (len(ids), 1)), cache)


def arguments(chances, inputs=((3, 0, 0, 0),), **changes):
    inputs = jnp.array(inputs)
    time_step = decoding.infer_initial_time_step(inputs, pad_id=0)
    return {
        "inputs": inputs,
        "time_step": time_step,
        "cache": {},
        "tokens_to_scores": constant(chances),
        "num_decodes": 2,
    } | changes


def test_minus_infinity_is_an_ordinary_score_and_a_full_prompt_is_forced_once():
    outputs = jb.beam_search_decode(**arguments([0, 0.25, 0.75, 0], [[3, 3, 3, 3]]), eos_id=1)
    assert outputs.sequences.tolist() == [[[3, 3, 3, 1], [0, 0, 0, 0]]]
    np.testing.assert_allclose(outputs.scores, [[np.log(0.25), NO]], rtol=1e-6)
    assert outputs.live_sequences[0, 0].tolist() == [3, 3, 3, 2]


def test_the_python_loop_gives_the_same_outputs():
    beams, samples = (
        arguments([0.1, 0.2, 0.3, 0.4], eos_id=1),
        arguments(
            [0.1, 0.2, 0.3, 0.4],
            prng_key=KEY,
            stop_decoding_condition=decoding.StopOnSubsequence(1),
        ),
    )
    assert_same(jb.beam_search_decode(**beams, loop="python"), jb.beam_search_decode(**beams))
    assert_same(jb.sample_decode(**samples, loop="python"), jb.sample_decode(**samples))


def test_a_merger_adds_up_equivalent_prefixes():
    class ByMultiset(decoding.PrefixMerger):
        def init_state(self, *, tokens):
            return jnp.zeros(tokens.shape[:2], jnp.int32)

        def update(self, *, tokens, state):
            return state + 10**tokens

        def compute(self, state):
            return decoding.compute_merge_matrix_by_prefix_ids(state)

    given = arguments(
        [0, 0.1, 0.5, 0.4], [[3, 0, 0]], num_decodes=6, eos_id=1, prefix_merger=ByMultiset()
    )
    outputs = jb.beam_search_decode(**given)
    found = dict(
        zip(map(tuple, outputs.sequences[0].tolist()), np.exp(outputs.scores[0]), strict=True)
    )
    assert found[2, 3, 1] == pytest.approx(2 * 0.5 * 0.4 * 0.1, rel=1e-5)
    assert (3, 2, 1) not in found


def test_samples_follow_the_softmax_and_keep_the_raw_scores():
    given = arguments(
        [0, 1.0, 3.0], [[2, 2, 0]], num_decodes=2000, input_token_scores=jnp.array([[-7.0, -8.0]])
    )
    outputs = jb.sample_decode(
        **given, prng_key=KEY, stop_decoding_condition=decoding.StopOnSubsequence([[1]])
    )
    sequences = np.asarray(outputs.sequences[0])
    assert_frequencies(
        list(map(tuple, sequences.tolist())),
        {(2, 1, 0): 4 / 16, (2, 2, 1): 3 / 16, (2, 2, 2): 9 / 16},
    )
    np.testing.assert_allclose(
        outputs.token_scores[0],
        np.where([True, False, False], -7, (sequences == 2) * np.log(3)),
        atol=1e-6,
    )


def test_stop_conditions():
    sequences, given = (
        jnp.array([[[5, 1, 2, 3], [5, 3, 4, 3]]] * 2),
        {"index": jnp.array([2, 3]), "prefix_len": jnp.array([1, 1])},
    )
    suffix, length = decoding.StopOnSubsequence([[1, 2], [3, 4, 3]]), decoding.StopOnMaxLength(2)
    assert suffix(sequences=sequences, **given).tolist() == [[True, False], [False, True]]
    assert length(sequences=sequences, **given).tolist() == [[False, False], [True, True]]
    either = decoding.CompositeDecodingCondition([suffix, length])
    assert either(sequences=sequences, **given).tolist() == [[True, False], [True, True]]
    outputs = jb.sample_decode(
        **arguments([0, 0, 1], [[2, 0, 0, 0, 0], [2, 2, 0, 0, 0]]),
        prng_key=KEY,
        stop_decoding_condition=either,
    )
    assert outputs.sequences[:, 0].tolist() == [[2, 2, 2, 0, 0], [2, 2, 2, 2, 0]]


def test_logit_modifiers_keep_ties():
    logits = jnp.log(jnp.array([[0.1, 0.4, 0.25, 0.25]]))
    for modifier, kept in [
        (logit_modifiers.top_k_logits(2), [0, 1, 1, 1]),
        (logit_modifiers.top_p_logits(0.3), [0, 1, 0, 0]),
        (logit_modifiers.top_p_logits(0.5), [0, 1, 1, 1]),
    ]:
        chained = logit_modifiers.chain(modifier, logit_modifiers.scale_by(0.5))
        np.testing.assert_allclose(chained(logits), 2 * np.where(kept, logits, NO))
    with pytest.raises(ValueError, match="temperature"):
        logit_modifiers.scale_by(0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eos_id": 4}, "eos_id holds id 4"),
        ({"num_decodes": 0}, "num_decodes"),
        ({"max_decode_len": 2}, "max_decode_len"),
        ({"time_step": jnp.array([0, 0])}, "time_step"),
        ({"time_step": jnp.array([4])}, "time_step"),
        ({"loop": "scan"}, "loop"),
        ({"tokens_to_scores": lambda ids, cache: (jnp.zeros((1, 4)), cache)}, "tokens_to_scores"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        jb.beam_search_decode(**arguments([0.25] * 4, eos_id=1) | changes)


class Pointer:
    """Says the source token that the step's biases point at, and counts in two stacked layers."""

    prng_key = KEY

    def prefill_states(
        self, *, time_step, input_batch, cross_attention_data, cross_attention_logit_biases
    ):
        assert input_batch.keys() == {"prefix", "input_ids", "offset"}
        states = {
            "time_step": time_step,
            "layers": jnp.stack([time_step, input_batch["offset"]]),
            "index": jnp.zeros(2, int),
        }
        return states, {"logits": jnp.zeros((len(time_step), 1, 8))}

    def extend_step(
        self, *, cached_states, input_batch, cross_attention_data, cross_attention_logit_biases
    ):
        rows = len(input_batch["input_ids"])
        assert cross_attention_logit_biases.shape == (rows, 1, 1, 5)
        pointed = jax.nn.softmax(cross_attention_logit_biases[:, 0]) @ cross_attention_data
        tokens = pointed[..., 0].round().astype(int) + cached_states["layers"][1][:, None]
        return cached_states | {"time_step": cached_states["time_step"] + 1}, {
            "logits": 20 * jax.nn.one_hot(tokens, 8)
        }


class TestDecodingLayer:
    def inputs(self):
        return {
            "input_batch": {"prefix": jnp.array([[7, 0], [7, 6]]), "offset": jnp.array([0, 1])},
            "max_sequence_length": 5,
            "num_decodes": 2,
            "cross_attention_data": jnp.array([[2.0, 3, 4, 1, 5], [1, 2, 3, 4, 0]])[..., None],
            "cross_attention_logit_biases": jnp.log(jnp.stack([jnp.eye(5)] * 2)),
        }

    def test_each_row_reads_its_own_source_at_its_own_step(self):
        layer, expected = decoder.DecodingLayer(Pointer()), [[2, 3, 4, 1, 0], [6, 3, 4, 5, 1]]
        assert layer.beam_search_decode(**self.inputs()).sequences[:, 0].tolist() == expected
        assert (
            jax.jit(lambda: layer.beam_search_decode(**self.inputs()))().sequences[:, 0].tolist()
            == expected
        )
        outputs = layer.sample_decode(
            **self.inputs(), logits_modifier=logit_modifiers.top_k_logits(1)
        )
        assert outputs.sequences[:, 1].tolist() == expected
        assert outputs.token_scores[1, 0, 0] == pytest.approx(np.log(1 / 8))

    @pytest.mark.parametrize("method", ["beam_search_decode", "sample_decode"])
    def test_lowers_for_accelerators(self, method):
        decode = getattr(decoder.DecodingLayer(Pointer()), method)
        program = jax.jit(lambda: decode(**self.inputs()).sequences)
        exported = jax.export.export(program, platforms=["cuda", "tpu"])()
        assert exported.out_avals[0].shape == (2, 2, 5)

    def test_bad_prefixes(self):
        layer = decoder.DecodingLayer(Pointer())
        with pytest.raises(ValueError, match='"prefix"'):
            layer.beam_search_decode(**self.inputs() | {"input_batch": {}})
        with pytest.raises(ValueError, match="max_sequence_length"):
            layer.sample_decode(**self.inputs() | {"max_sequence_length": 1})


def test_calls_outside_jit_see_new_weights_and_compile_once(compiled):
    def step(ids, cache):
        return jnp.tile(scores, (len(ids), 1)), cache

    given = arguments([], tokens_to_scores=step, eos_id=1)
    for token, alpha in [(2, 0.5), (3, 1.0)]:
        scores = np.float32(np.arange(4) == token) - 1
        compiled.clear()
        outputs = jb.beam_search_decode(**given, brevity_penalty=jb.brevity_penalty_fn(alpha=alpha))
        assert outputs.live_sequences.tolist()[0][0][0] == token
    assert compiled == []
