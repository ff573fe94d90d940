"""GPT-2 as a closure over a plain cache, the way a user of axlearn's loop would write it."""

import jax
import jax.numpy as jnp


def _norm(x, norm):
    return jax.nn.standardize(x, epsilon=1e-5) * norm.scale + norm.bias


def _dense(x, weights):
    return (x.astype(weights["kernel"].dtype) @ weights["kernel"]).astype(x.dtype) + weights.get(
        "bias", 0
    )


def forward(params, tokens, cache):
    """Reads tokens [rows, t] and returns the next token's log-probabilities, with EOS banned."""
    decoder, index, (rows, steps) = params["decoder"], cache["index"], tokens.shape
    positions = index + jnp.arange(steps)
    x, layers = params["embedding"][tokens] + decoder.positions[positions], []
    for layer, stored in zip(decoder.layers, cache["layers"], strict=True):
        attention, mlp = layer.attention, layer.feed_forward
        qkv = _dense(_norm(x, attention.norms.before), attention.qkv)
        queries, *new = qkv.reshape(rows, steps, 3, 12, 64).transpose(2, 0, 3, 1, 4)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(a, b, index, 2)
            for a, b in zip(stored, new, strict=True)
        )
        scores = jnp.where(
            jnp.arange(keys.shape[2]) <= positions[:, None], queries @ keys.mT / 8, -1e30
        )
        x += _dense(
            (jax.nn.softmax(scores) @ values).swapaxes(1, 2).reshape(x.shape), attention.out
        )
        x += _dense(jax.nn.gelu(_dense(_norm(x, mlp.norms.before), mlp.up)), mlp.down)
        layers.append((keys, values))
    log_probs = jax.nn.log_softmax(_dense(_norm(x[:, -1], decoder.final_norm), params["head"]))
    return log_probs.at[:, -1].set(-1e7), {"index": index + steps, "layers": layers}


def decode(beam_search_decode, beams, limit, params, prompts):
    """Prefills once per example, and returns the best live beam's new tokens."""
    batch, length = prompts.shape
    empty = jnp.zeros((batch, 12, length + limit, 64))
    _, cache = forward(
        params, prompts[:, :-1], {"index": jnp.int32(0), "layers": [(empty, empty)] * 12}
    )
    outputs = beam_search_decode(
        inputs=jnp.pad(prompts, [(0, 0), (0, limit - 1)]),
        time_step=jnp.full(batch, length - 1),
        cache=cache,
        tokens_to_scores=lambda ids, cache: forward(params, ids, cache),
        eos_id=50256,
        num_decodes=beams,
    )
    return outputs.live_sequences[:, 0, length - 1 :]
