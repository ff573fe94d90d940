"""What the adapters give a module, and what they refuse to guess."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from tests.flax import common
from tests.flax.common import HEADS, PROMPTS, VOCAB, WIDTH
from tests.kinds import weights

KEY, TOKENS = jax.random.key(0), np.int32([[3, 4, 5], [6, 7, 8]])
SOFT = np.random.default_rng(0).normal(size=(2, 3, WIDTH)).astype(np.float32)


def initialised(module, *inputs):
    return weights(jax.eval_shape(module.init, KEY, *inputs), 0.4)


class Renamed(nn.Module):
    decode: bool = False

    def setup(self):
        self.embed, self.place = nn.Embed(VOCAB, WIDTH), nn.Embed(64, WIDTH)
        self.attention = nn.MultiHeadDotProductAttention(HEADS, decode=self.decode)
        self.head = nn.Dense(VOCAB)

    def from_embeddings(self, x, position_ids=None):
        x += self.place(jnp.arange(x.shape[1])[None] if position_ids is None else position_ids)
        return self.head(x + self.attention(x, mask=nn.make_causal_mask(x[..., 0])))

    def prepending(self, tokens, source):
        x = jnp.concatenate([source, self.embed(tokens)], axis=1)
        return self.from_embeddings(x)[:, source.shape[1] :]

    def __call__(self, tokens, position_ids=None):
        return self.from_embeddings(self.embed(tokens), position_ids)


VARIABLES = initialised(Renamed(), TOKENS)
POSITIONS = {"position_ids": "positions"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "position_ids=None.*aliases={'position_ids': 'positions'}"),
        ({"call": lambda module, tokens, start=0: module(tokens)}, "start=0"),
        ({"call": lambda module, tokens, cache: module(tokens)}, "'cache'.*from_apply"),
        ({"call": lambda module, tokens: (module(tokens), {})}, "from_apply"),
        ({"aliases": {"position_ids": "places"}}, "places"),
        ({"aliases": {"places": "positions"}}, "places"),
        (
            {"encode": lambda module, x: x, "call": lambda module, tokens, encoded, mask=None: 0},
            "'mask'",
        ),
    ],
)
def test_an_input_that_cannot_be_told_is_refused_with_its_keyword(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.from_linen(Renamed(), VARIABLES, **keywords)


def test_an_encoder_is_not_left_to_read_padding():
    model = jb.from_linen(
        Renamed(),
        VARIABLES,
        encode=lambda module, source, attention_mask=None: module.embed(source),
        call=lambda module, tokens, encoded, positions, source_mask: module(tokens, positions),
        start_id=0,
    )
    with pytest.raises(TypeError, match="'attention_mask': 'source_mask'"):
        jb.greedy(model, PROMPTS, max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keywords", "way"),
    [
        ({"embed": "embed", "call": "from_embeddings", "aliases": POSITIONS}, common.FASTEST),
        ({"call": "prepending"}, "no cache"),
    ],
    ids=["embed", "by the module"],
)
def test_a_soft_prompt_precedes_the_tokens(keywords, way):
    model = jb.from_linen(Renamed(), VARIABLES, **keywords)
    assert common.way(model, SOFT) == way
    result = jb.beam_search(model, PROMPTS, source=SOFT, **common.SETTINGS)
    forward = jax.jit(lambda *inputs: Renamed().apply(VARIABLES, *inputs, method="prepending"))
    for b, prompt in enumerate(PROMPTS):
        common.assert_searches_like(result, b, lambda x, b=b: forward(x, SOFT[b, None]), prompt)


@pytest.mark.slow
def test_features_may_take_the_place_of_the_prompt():
    def call(module, tokens, encoded, positions):
        return module.from_embeddings(module.embed(tokens) + encoded, positions)

    def encode(module, features):
        return features.mean(1, keepdims=True)

    def forward(source, tokens):
        return Renamed().apply(VARIABLES, tokens, encode(None, source), None, method=call)

    model = jb.from_linen(Renamed(), VARIABLES, call=call, encode=encode, start_id=2)
    assert jb.check_model(model, SOFT, jax.jit(forward)) < 1e-4


class Random(nn.Module):
    carry_init: object

    @nn.compact
    def __call__(self, tokens):
        cell = nn.GRUCell(VOCAB, carry_init=self.carry_init)
        carry = cell.initialize_carry(self.make_rng("carry"), (1, VOCAB))
        return jax.nn.one_hot(tokens + 1, VOCAB) + carry[None]


def test_a_key_is_asked_for_only_if_it_matters():
    def first(model):
        return jax.jit(lambda: model.extend(TOKENS[:, :1], model.init_cache(2, 2, None))[0])()

    logits = first(jb.from_linen(Random(nn.initializers.zeros), {})).logits
    np.testing.assert_array_equal(logits, jax.nn.one_hot(TOKENS[:, :1] + 1, VOCAB))
    noisy, rngs = Random(nn.initializers.uniform(1.0)), {"carry": KEY}
    with pytest.raises(ValueError, match="rngs="):
        first(jb.from_linen(noisy, {}))
    expected = jax.jit(lambda: noisy.apply({}, TOKENS[:, :1], rngs=rngs))()
    np.testing.assert_allclose(first(jb.from_linen(noisy, {}, rngs=rngs)).logits, expected, 1e-6)


@pytest.mark.slow
def test_the_checker_accepts_a_forward_pass_that_shifts_its_input_and_masks_padding():
    def forward(tokens):
        targets = jnp.roll(tokens, -1, axis=1)
        return Renamed().apply(VARIABLES, tokens) * ((tokens > 0) & (targets > 0))[..., None]

    model = jb.from_linen(Renamed(), VARIABLES, aliases=POSITIONS)
    assert jb.check_model(model, TOKENS, jax.jit(forward), steps=20) < 1e-4
