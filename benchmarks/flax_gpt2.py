"""GPT-2 as a user would write it, in Linen and NNX, with either attention layer."""

import flax.linen as nn
import jax

import jaxbeam as jb

VOCAB, WIDTH, HEADS, LAYERS = 50257, 768, 12, 12


class LinenLayer(nn.Module):
    attention: type

    @nn.compact
    def __call__(self, x):
        x += self.attention(HEADS, decode=True, name="attention")(
            nn.LayerNorm(1e-5, name="attention_norm")(x)
        )
        hidden = nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm(1e-5, name="mlp_norm")(x))
        return x + nn.Dense(WIDTH, name="down")(nn.gelu(hidden))


class LinenGPT(nn.Module):
    attention: type

    @nn.compact
    def __call__(self, tokens, positions):
        x = nn.Embed(VOCAB, WIDTH, name="embed")(tokens) + nn.Embed(1024, WIDTH, name="place")(
            positions
        )
        for i in range(LAYERS):
            x = LinenLayer(self.attention, name=f"layer_{i}")(x)
        return nn.Dense(VOCAB, use_bias=False, name="head")(nn.LayerNorm(1e-5, name="norm")(x))


def _attention(block):
    """Takes the built-in model's joined projection apart, into Flax's names and shapes."""
    qkv = {name: x.reshape(*x.shape[:-1], 3, HEADS, -1) for name, x in block.qkv.items()}
    parts = {
        name: jax.tree.map(lambda x, i=i: x[..., i, :, :], qkv)
        for i, name in enumerate(("query", "key", "value"))
    }
    return parts | {"out": block.out | {"kernel": block.out["kernel"].reshape(HEADS, -1, WIDTH)}}


def _norm(norm):
    return {"scale": norm.scale, "bias": norm.bias}


def _parameters(built_in):
    params, decoder = built_in.params, built_in.params["decoder"]
    return {
        "embed": {"embedding": params["embedding"]},
        "place": {"embedding": decoder.positions},
        "norm": _norm(decoder.final_norm),
        "head": params["head"],
    } | {
        f"layer_{i}": {
            "attention_norm": _norm(layer.attention.norms.before),
            "attention": _attention(layer.attention),
            "mlp_norm": _norm(layer.feed_forward.norms.before),
            "up": layer.feed_forward.up,
            "down": layer.feed_forward.down,
        }
        for i, layer in enumerate(decoder.layers)
    }


def linen(built_in, beam_aware):
    module = LinenGPT((jb.linen if beam_aware else nn).MultiHeadDotProductAttention)
    return jb.from_linen(module, {"params": _parameters(built_in)}, eos_id=built_in.traits.eos_id)


def with_nnx(built_in, beam_aware):
    from flax import nnx

    def norm(rngs):
        return nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.attention = (jb.nnx if beam_aware else nnx).MultiHeadAttention(
                HEADS, WIDTH, decode=True, rngs=rngs
            )
            self.attention_norm, self.mlp_norm = norm(rngs), norm(rngs)
            self.up, self.down = (
                nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
                nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
            )

        def __call__(self, x):
            x += self.attention(self.attention_norm(x))
            return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))

    class GPT(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.place = (nnx.Embed(size, WIDTH, rngs=rngs) for size in (VOCAB, 1024))
            self.norm, self.head = norm(rngs), nnx.Linear(WIDTH, VOCAB, use_bias=False, rngs=rngs)
            for i in range(LAYERS):
                setattr(self, f"layer_{i}", Layer(rngs))

        def __call__(self, tokens, positions):
            x = self.embed(tokens) + self.place(positions)
            for i in range(LAYERS):
                x = getattr(self, f"layer_{i}")(x)
            return self.head(self.norm(x))

    graph, state = nnx.split(nnx.eval_shape(lambda: GPT(nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, _parameters(built_in))
    return jb.from_nnx(nnx.merge(graph, state), eos_id=built_in.traits.eos_id)
