"""A GPT-2-sized model as a user would write it, in Linen and NNX, with either attention layer."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxbeam as jb

VOCAB, WIDTH, HEADS, LAYERS = 50257, 768, 12, 12


class LinenGPT(nn.Module):
    attention: type
    decode: bool = False

    @nn.compact
    def __call__(self, tokens, positions):
        x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(1024, WIDTH)(positions)
        for _ in range(LAYERS):
            x += self.attention(HEADS, decode=self.decode)(nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCAB, use_bias=False)(nn.LayerNorm()(x))


def _filled_like(shapes):
    """Random weights, drawn once: initialising each of them takes longer than the benchmark."""
    noise = 0.02 * jax.random.normal(jax.random.key(0), (VOCAB * WIDTH,))
    return jax.tree.map(lambda x: noise[: x.size].reshape(x.shape) + (x.ndim == 1), shapes)


def linen(beam_aware):
    module = LinenGPT((jb.linen if beam_aware else nn).MultiHeadDotProductAttention)
    ids = jnp.zeros((1, 1), jnp.int32)
    return jb.from_linen(
        module, _filled_like(jax.eval_shape(module.init, jax.random.key(0), ids, ids))
    )


def with_nnx(beam_aware):
    from flax import nnx

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.attention = (jb.nnx if beam_aware else nnx).MultiHeadAttention(
                HEADS, WIDTH, decode=True, rngs=rngs
            )
            self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
            up, down = (
                nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
                nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
            )
            self.mlp = nnx.Sequential(nnx.LayerNorm(WIDTH, rngs=rngs), up, nnx.gelu, down)

        def __call__(self, x):
            x += self.attention(self.norm(x))
            return x + self.mlp(x)

    class GPT(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.place = (nnx.Embed(size, WIDTH, rngs=rngs) for size in (VOCAB, 1024))
            ending = (
                nnx.LayerNorm(WIDTH, rngs=rngs),
                nnx.Linear(WIDTH, VOCAB, use_bias=False, rngs=rngs),
            )
            self.layers = nnx.Sequential(*(Layer(rngs) for _ in range(LAYERS)), *ending)

        def __call__(self, tokens, positions):
            return self.layers(self.embed(tokens) + self.place(positions))

    graph, shapes = nnx.split(nnx.eval_shape(lambda: GPT(nnx.Rngs(0))))
    return jb.from_nnx(nnx.merge(graph, _filled_like(shapes)))
