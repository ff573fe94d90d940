import subprocess
import sys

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


@pytest.mark.slow
def test_it_may_be_the_first_import():
    code = "from jaxbeam.axlearn import decoder, decoding, logit_modifiers"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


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


@pytest.mark.slow
def test_a_plain_function_may_be_the_stop_condition():
    def after_two(*, index, sequences, prefix_len):
        return (index > prefix_len)[:, None]

    outputs = jb.sample_decode(
        **arguments([0, 0, 1]), prng_key=KEY, stop_decoding_condition=after_two
    )
    assert outputs.sequences.tolist() == [[[2, 2, 0, 0]] * 2]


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


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 3), (3, 2, 3), (6, 3)])
def test_top_p_takes_one_p_per_example(shape):
    logits = jnp.broadcast_to(jnp.log(jnp.array([0.2, 0.5, 0.3])), shape)
    kept = logit_modifiers.top_p_logits(jnp.array([0.4, 0.9, 0.7]))(logits) > NO
    expected = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 1]])
    assert (kept.reshape(3, -1, 3) == expected[:, None]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("k", "kept"), [(1, [1]), (3, [0, 1, 3]), (9, [0, 1, 2, 3])])
def test_top_k_can_break_ties_by_index(k, kept):
    modifier = logit_modifiers.top_k_logits(k, break_ties="smallest_index")
    logits = jnp.float16([1, 2, 1, 2])
    assert modifier(logits).tolist() == [x if i in kept else NO for i, x in enumerate(logits)]


def test_log_probs_are_float32_and_then_modified():
    logits = jnp.zeros((1, 4), jnp.bfloat16)
    log_probs = decoder.log_probs_from_logits(logits, logit_modifiers.scale_by(0.5))
    np.testing.assert_allclose(log_probs, [[2 * np.log(0.25)] * 4], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: logit_modifiers.top_k_logits(1, break_ties="first"), "break_ties"),
        (lambda: logit_modifiers.top_p_logits(np.ones((2, 1))), "one per example"),
        (lambda: logit_modifiers.top_p_logits(np.ones(2))(np.ones((3, 2))), "one per example"),
        (lambda: logit_modifiers.chain(0.5), "must be a function"),
        (lambda: decoding.CompositeDecodingCondition([]), "at least one"),
    ],
)
def test_bad_modifiers_and_conditions(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.slow
def test_sampling_takes_a_prompt_that_leaves_no_room():
    given = arguments([0, 0, 1], [[1, 1], [1, 0]], time_step=jnp.array([2, 0]), prng_key=KEY)
    outputs = jb.sample_decode(**given, stop_decoding_condition=decoding.StopOnSubsequence(1))
    assert outputs.sequences[:, 0].tolist() == [[1, 0], [2, 2]]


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
        last = jnp.maximum(time_step - 1, 0)[:, None, None]
        biases = jnp.take_along_axis(cross_attention_logit_biases, last, axis=1)
        return states, self.outputs(states, cross_attention_data, biases)

    def extend_step(
        self, *, cached_states, input_batch, cross_attention_data, cross_attention_logit_biases
    ):
        rows = len(input_batch["input_ids"])
        assert cross_attention_logit_biases.shape == (rows, 1, 1, 5)
        states = cached_states | {"time_step": cached_states["time_step"] + 1}
        return states, self.outputs(
            states, cross_attention_data, cross_attention_logit_biases[:, 0]
        )

    def outputs(self, states, data, biases):
        pointed = jax.nn.softmax(biases) @ data
        tokens = pointed[..., 0].round().astype(int) + states["layers"][1][:, None]
        return {"logits": 20 * jax.nn.one_hot(tokens, 8)}


class Steady:
    """Gives every token the same chances, with logits for `columns` positions of the prefix."""

    prng_key = KEY

    def __init__(self, chances, columns=1):
        self.logits, self.columns = jnp.log(jnp.array(chances)), columns

    def prefill_states(self, *, time_step, **_):
        logits = jnp.tile(self.logits, (len(time_step), self.columns, 1))
        is_last = (jnp.arange(self.columns) == time_step[:, None] - 1) | (self.columns == 1)
        return {"time_step": time_step}, {"logits": jnp.where(is_last[..., None], logits, 0)}

    def extend_step(self, *, cached_states, input_batch, **_):
        return cached_states, {
            "logits": jnp.tile(self.logits, (len(input_batch["input_ids"]), 1, 1))
        }

    def sample(self, prefix, length, num_decodes=1, **options):
        return decoder.DecodingLayer(self).sample_decode(
            input_batch={"prefix": jnp.array(prefix)},
            max_sequence_length=length,
            num_decodes=num_decodes,
            **options,
        )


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

    @pytest.mark.slow
    @pytest.mark.parametrize("columns", [1, 4])
    def test_samples_are_independent_and_go_on_past_a_first_eos(self, columns):
        outputs = Steady([0, 0.25, 0.75], columns).sample([[2, 2]], 4, 2000)
        sequences = np.asarray(outputs.sequences[0])
        rests = {(1, 0): 4 / 16, (2, 1): 3 / 16, (2, 2): 9 / 16}
        firsts = {1: 0.25, 2: 0.75}
        assert_frequencies(
            list(map(tuple, sequences.tolist())),
            {(2, first, *rest): firsts[first] * rests[rest] for first in firsts for rest in rests},
        )
        scores = np.log([1, 0.25, 0.75])[sequences] * [0, 1, 1, 1]
        np.testing.assert_allclose(outputs.token_scores[0], scores, atol=1e-6)

    @pytest.mark.slow
    def test_a_length_limit_leaves_out_the_first_token(self):
        stop = decoding.StopOnMaxLength(1)
        outputs = Steady([0, 0, 1]).sample([[1, 0], [1, 1]], 5, stop_decoding_condition=stop)
        assert outputs.sequences[:, 0].tolist() == [[2, 2, 2, 0, 0], [1, 2, 2, 2, 0]]

    def test_bad_prefill_logits(self):
        with pytest.raises(ValueError, match="prefill_states must return"):
            Steady([0, 0, 1], columns=2).sample([[1]], 5)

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
