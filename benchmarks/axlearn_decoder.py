"""Times our `DecodingLayer` against axlearn's on its own `Decoder`, both inside `jit`.

Needs a checkout of apple/axlearn on PYTHONPATH, and the JAX that it pins. Usage:
python -m benchmarks.axlearn_decoder [stacked] [repeated] [cross]
"""

import sys
import time

import jax
import numpy as np
from axlearn.common import attention, decoder, decoding, embedding, logit_modifiers, module

import jaxbeam as jb

LAYERS, WIDTH, HEADS, VOCAB = 4, 256, 4, 32_000
BATCH, DECODES, PROMPT, SOURCE, LENGTH = 4, 4, 16, 32, 64
MODELS = {
    "stacked": (attention.StackedTransformerLayer, False),
    "repeated": (attention.RepeatedTransformerLayer, False),
    "cross": (attention.RepeatedTransformerLayer, True),
}


def decoder_config(stack, layers, width, heads, vocab, length, cross):
    layer = attention.TransformerLayer.default_config()
    layer.feed_forward.hidden_dim = 4 * width
    layer.self_attention.attention.set(num_heads=heads, causal=True)
    if cross:
        layer.cross_attention = attention.TransformerAttentionLayer.default_config()
        layer.cross_attention.set(source_dim=width).attention.set(num_heads=heads)
    positions = attention.LearnedPositionalEmbedding.default_config().set(shape=(length,))
    return decoder.Decoder.default_config().set(
        name="decoder",
        dim=width,
        vocab_size=vocab,
        emb=embedding.TransformerTextEmbeddings.default_config().set(pos_emb=positions),
        transformer=stack.default_config().set(num_layers=layers, layer=layer),
    )


def program(layer, method, **options):
    def run(state, inputs):
        inputs = inputs | options | {"max_sequence_length": LENGTH, "num_decodes": DECODES}
        key = jax.random.PRNGKey(0)
        return module.functional(layer, key, state, inputs, method=method, is_training=False)[0]

    return jax.jit(run)


def median_seconds(programs, *args, repeats=5):
    """Runs the programs in turn, so that a busy moment slows them alike."""
    seconds = np.zeros((repeats + 1, len(programs)))
    for index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        jax.block_until_ready(programs[index[1]](*args))
        seconds[index] = time.perf_counter() - start
    return np.median(seconds[1:], axis=0)


def compare(name):
    stack, cross = MODELS[name]
    config = decoder_config(stack, LAYERS, WIDTH, HEADS, VOCAB, LENGTH, cross)
    configs = config, config.clone(decoding=jb.DecodingLayer.default_config())
    layers = [config.instantiate(parent=None) for config in configs]
    state = layers[0].initialize_parameters_recursively(jax.random.PRNGKey(0))
    rng = np.random.default_rng(0)
    inputs = {"input_batch": {"prefix": rng.integers(2, VOCAB, (BATCH, PROMPT), np.int32)}}
    if cross:
        inputs["cross_attention_data"] = rng.standard_normal((BATCH, SOURCE, WIDTH), np.float32)

    def sampler(layer, modifier):
        # Nothing stops early, so both take the same number of steps.
        options = {"logits_modifier": modifier, "stop_decoding_condition": lambda **_: False}
        return program(layer, "sample_decode", **options)

    # On random weights, only so strong a penalty keeps a search going to its last step.
    penalty = decoding.brevity_penalty_fn(alpha=4.0, bp_type="hf")
    searches = [program(layer, "beam_search_decode", brevity_penalty=penalty) for layer in layers]
    modifiers = [m.top_p_logits(0.9) for m in (logit_modifiers, jb.axlearn.logit_modifiers)]
    for task, programs in [
        ("beam search", searches),
        ("sampling", [sampler(layer, None) for layer in layers]),
        ("top-p", list(map(sampler, layers, modifiers))),
    ]:
        theirs, ours = median_seconds(programs, state, inputs)
        print(f"{name}, {task}: axlearn {theirs:.3f} s, jaxbeam {ours:.3f} s, {theirs / ours:.2f}x")
    theirs, ours = (search(state, inputs) for search in searches)
    np.testing.assert_array_equal(ours.sequences, theirs.sequences)
    np.testing.assert_array_equal(ours.live_sequences, theirs.live_sequences)
    assert ours.live_sequences[..., -1].any(1).all(), "a search ended early"


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        compare(name)
