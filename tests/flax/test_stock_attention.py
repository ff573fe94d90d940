"""Modules with Flax's own attention give what they give when they decode one token at a time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from tests.flax import common
from tests.flax.common import FASTEST, HEADS, LENGTH, VOCAB, WIDTH
from tests.kinds import weights

STOCK = nn.MultiHeadDotProductAttention
PROMPTS = [[3, 0, 5, 6, 7, 2, 9, 4, 4, 8], [0, 2, 4], [5]]
SLOWEST = ("in turn", "own keys")


def with_distance_bias(queries, keys, values, mask=None):
    seen = 1 if mask is None else mask.sum(-1, keepdims=True)
    distance = seen - jnp.arange(keys.shape[1])[None, None, None]
    return nn.dot_product_attention(queries, keys, values, -0.3 * distance, mask)


class Subclass(STOCK):
    quirk: str = ""

    @nn.compact
    def __call__(self, x, mask=None):
        index = self.get_variable("cache", "cache_index", 0)
        y = super().__call__(x * jnp.cos(index), mask=mask)
        if self.quirk == "reads keys":
            y += self.get_variable("cache", "cached_key").sum((1, 2, 3))[:, None, None]
        if self.quirk == "wraps around":
            self.put_variable("cache", "cache_index", (index + 1) % 4)
        return y


class Block(nn.Module):
    quirk: str

    @nn.compact
    def __call__(self, x, mask):
        if self.quirk in ("reads index", "reads keys", "wraps around"):
            layer = Subclass(HEADS, decode=True, quirk=self.quirk)
        elif self.quirk == "attention_fn":
            layer = STOCK(HEADS, decode=True, attention_fn=with_distance_bias)
        else:
            layer = STOCK(HEADS, decode=True)
        x += layer(x, mask=mask)
        if self.quirk == "recurrent":
            is_made = self.has_variable("cache", "carry")
            carry = self.variable("cache", "carry", jnp.zeros, (len(x), 1, WIDTH))
            if is_made:
                carry.value = x = jnp.tanh(x + carry.value)
        return x, None


class Quirky(nn.Module):
    quirk: str

    @nn.compact
    def __call__(self, tokens, inputs_positions=None):
        is_made = self.has_variable("cache", "counter")
        counter = self.variable("cache", "counter", jnp.uint32, 0)
        position, mask, block = counter.value, None, Block
        if is_made:
            counter.value += 1
        x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(position[None, None])
        if self.quirk == "masks its token":
            mask = nn.make_attention_mask(tokens > 0, tokens > 0)
        if self.quirk == "masks the cache":  # A window of its own for each head and token.
            reach = tokens[:, None, :, None] % 3 + jnp.arange(HEADS)[None, :, None, None]
            mask = position.astype(int) - jnp.arange(LENGTH)[None, None, None] < reach
        if self.quirk == "scan and remat":
            block = nn.scan(
                nn.remat(Block),
                variable_axes={"params": 0, "cache": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=3,
            )
        return nn.Dense(VOCAB)(block(self.quirk)(x, mask)[0])


WAYS = {
    "masks its token": FASTEST,
    "masks the cache": FASTEST,
    "scan and remat": FASTEST,
    "reads index": FASTEST,
    "recurrent": ("in turn", "shared keys"),
    "attention_fn": SLOWEST,
    "reads keys": SLOWEST,
    "wraps around": SLOWEST,
}


def build(quirk):
    module = Quirky(quirk)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, LENGTH), np.int32))
    cache = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes["cache"])

    def own_decoding(params, tokens):
        def step(cache, token):
            variables = {"params": params, "cache": cache}
            logits, new = module.apply(variables, token[None, None], mutable=["cache"])
            return new["cache"], logits[:, 0]

        return jax.lax.scan(step, cache, tokens[0])[1].swapaxes(0, 1)

    def adapted(params):
        # A counter tells that the optional input is not needed, unless there is other state too.
        settled = {} if WAYS[quirk] == FASTEST else {"inputs_positions": None}
        return jb.from_linen(module, {"params": params}, max_length=LENGTH, **settled)

    return adapted, weights(shapes["params"], 0.4), jax.jit(own_decoding)


@pytest.mark.slow
@pytest.mark.parametrize("quirk", WAYS)
def test_a_ragged_search_gives_the_modules_own_decoding(quirk):
    adapted, params, own_decoding = build(quirk)
    assert common.way(adapted(params)) == WAYS[quirk]
    result = jb.beam_search(adapted(params), PROMPTS, num_beams=3, max_new_tokens=6)
    common.assert_scores_like(result, lambda tokens: own_decoding(params, tokens), PROMPTS)


@pytest.mark.slow
@pytest.mark.parametrize("quirk", ["masks the cache", "recurrent"])
def test_scores_have_the_gradient_of_the_modules_own_decoding(quirk):
    adapted, params, own_decoding = build(quirk)
    prompts, outputs = PROMPTS[:2], [[2, 3], [4, 5, 6]]

    def own_total(params):
        total = 0
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = np.resize(prompt + output, (1, LENGTH))
            log_probs = jax.nn.log_softmax(own_decoding(params, tokens)[0, len(prompt) - 1 :])
            total += log_probs[np.arange(len(output)), np.array(output)].sum()
        return total

    def total(params):
        return jb.score(adapted(params), prompts, outputs).scores.sum()

    got, expected = (jax.jit(jax.grad(fn))(params) for fn in (total, own_total))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, expected)


@pytest.mark.slow
def test_a_prompt_is_read_inside_shard_map():
    adapted, params, own_decoding = build("masks its token")
    prompts, rows = np.int32(PROMPTS[:1]), jax.P("rows")

    @jax.shard_map(mesh=jax.sharding.Mesh(jax.devices()[:1], "rows"), in_specs=rows, out_specs=rows)
    def search(prompts):
        return jb.greedy(adapted(params), prompts, max_new_tokens=3)

    result = jax.jit(search)(prompts)
    common.assert_scores_like(result, lambda tokens: own_decoding(params, tokens), PROMPTS)


class ReadsFirstRow(nn.Module):
    """It takes the first row's position for every row's."""

    attention: type
    counts: bool
    decode: bool = False

    @nn.compact
    def __call__(self, tokens, positions):
        if self.counts and self.decode:
            counter = self.variable("cache", "end", jnp.zeros, len(tokens), jnp.int32)
            positions = counter.value[:, None] + jnp.arange(tokens.shape[1])[None]
            counter.value += tokens.shape[1]
        x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(positions[:1])
        x += self.attention(HEADS, decode=self.decode)(x, mask=nn.make_causal_mask(tokens))
        return nn.Dense(VOCAB)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "counts"),
    [(STOCK, False), (STOCK, True), (jb.linen.MultiHeadDotProductAttention, False)],
)
def test_the_rows_of_one_call_are_at_one_position(attention, counts):
    module, positions = ReadsFirstRow(attention, counts), np.arange(LENGTH)[None]
    variables = weights(jax.eval_shape(module.init, jax.random.key(0), positions, positions))
    forward = jax.jit(lambda tokens: module.apply(variables, tokens, positions))
    common.assert_decodes_like(jb.from_linen(module, variables, max_length=LENGTH), forward)
