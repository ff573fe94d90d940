import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxbeam as jb
from tests.flax import common
from tests.flax.common import HEADS, PROMPTS, SETTINGS, VOCAB, WIDTH
from tests.kinds import weights
from tests.tables import assert_same

STOCK, OURS = nn.MultiHeadDotProductAttention, jb.linen.MultiHeadDotProductAttention
TOKENS = jnp.array([[3, 4, 5], [6, 7, 8]])


class Layer(nn.Module):
    attention: type
    settings: tuple
    decode: bool

    @nn.compact
    def __call__(self, x, _=None):
        layer = self.attention(HEADS, decode=self.decode, **dict(self.settings))
        x += layer(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(WIDTH)(jnp.tanh(x)), None


class LanguageModel(nn.Module):
    attention: type = STOCK
    settings: tuple = ()
    scanned: bool = False
    counts: bool = False
    decode: bool = False

    @nn.compact
    def __call__(self, tokens, positions=None, train=True):
        if self.counts or positions is None:
            positions = jnp.arange(tokens.shape[1])[None]
        if self.counts and self.decode:
            # It does not start at zero, and advances even in the call that creates it.
            counter = self.variable("cache", "counter", lambda: jnp.int32(5))
            positions, counter.value = (
                positions + counter.value - 5,
                counter.value + tokens.shape[1],
            )
        x = nn.Embed(VOCAB, WIDTH)(tokens) + nn.Embed(128, WIDTH)(positions)
        x = nn.Dropout(0.5, deterministic=not train)(x)
        arguments = (self.attention, self.settings, self.decode)
        if self.scanned:
            stack = nn.scan(
                Layer,
                variable_axes={"params": 0, "cache": 0},
                split_rngs={"params": True},
                length=2,
            )
            x, _ = stack(*arguments)(x, None)
        else:
            for _ in range(2):
                x, _ = Layer(*arguments)(x)
        return nn.Dense(VOCAB)(x)


def initialised(module, *inputs, **keywords):
    return weights(
        jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs, **keywords)), 0.35
    )


def build(**fields):
    module = LanguageModel(**fields)
    variables = initialised(module, TOKENS, train=False)
    return module, variables, jax.jit(lambda tokens: module.apply(variables, tokens, train=False))


@pytest.mark.parametrize(
    "fields",
    [
        {"counts": True},
        {"scanned": True},
        {"attention": OURS, "counts": True},
        {"attention": OURS, "scanned": True},
        {"attention": OURS, "settings": (("num_kv_heads", 1), ("rotary", 100.0), ("window", 3))},
    ],
    ids=["counter", "scanned", "ours-counter", "ours-scanned", "ours-grouped-rotary-window"],
)
def test_decodes_like_a_search_without_a_cache(fields):
    module, variables, forward = build(**fields)
    common.assert_decodes_like(jb.from_linen(module, variables), forward)
    assert module.decode is False


def test_scanned_layers_split_many_samples_into_partitions():
    module, variables, forward = build(attention=OURS, scanned=True)
    common.assert_samples_like(jb.from_linen(module, variables), forward)


def test_beam_aware_attention_reads_a_prompt_in_one_pass():
    module, variables, forward = build(attention=OURS)
    model = jb.from_linen(module, variables)
    assert common.way(model) == common.FASTEST
    scored = jb.score(model, PROMPTS, [[2, 3], [4]])
    common.assert_scores_like(scored, forward)


def test_beam_aware_attention_has_the_stock_parameters_and_gradients():
    settings = (("normalize_qk", True), ("dropout_rate", 0.3), ("deterministic", False))
    stock, ours = (LanguageModel(attention, settings) for attention in (STOCK, OURS))
    rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    variables = jax.jit(stock.init)(rngs, TOKENS)
    assert_same(jax.jit(ours.init)(rngs, TOKENS), variables)

    def loss(variables, module):
        logits = module.apply(variables, TOKENS, rngs=rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS).mean()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    assert_same(gradient(variables, ours), gradient(variables, stock))


@pytest.mark.parametrize("attention", [STOCK, OURS])
def test_bfloat16(attention):
    module, variables, forward = build(attention=attention, settings=(("dtype", jnp.bfloat16),))
    assert jb.check_model(jb.from_linen(module, variables), TOKENS, forward, atol=0.1) < 0.1


class Recurrent(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, tokens):
        x, cell = nn.Embed(VOCAB, WIDTH)(tokens), nn.LSTMCell(WIDTH)
        carry = (jnp.ones((len(x), WIDTH)),) * 2
        stored = self.variable("cache", "carry", lambda: carry) if self.decode else None
        carry, x = nn.RNN(cell)(
            x, initial_carry=stored.value if stored else carry, return_carry=True
        )
        if stored:
            stored.value = carry
        return 5 * nn.Dense(VOCAB)(x)


def test_recurrent_cell():
    variables = initialised(Recurrent(), TOKENS)
    common.assert_decodes_like(
        jb.from_linen(Recurrent(), variables), jax.jit(lambda x: Recurrent().apply(variables, x))
    )


def test_a_module_that_takes_several_tokens_reads_ragged_prompts_in_chunks():
    variables = initialised(Recurrent(), TOKENS)
    prompts = [[3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 5], [8, 2, 3, 4], [5], [7, 6, 5, 4, 3, 2]]
    model = jb.from_linen(Recurrent(), variables, prefill_chunk=3)
    forward = jax.jit(lambda x: Recurrent().apply(variables, x))
    common.assert_scores_like(jb.greedy(model, prompts, max_new_tokens=3), forward, prompts)


def test_a_module_without_a_cache_reads_the_whole_sequence():
    class Averaging(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return nn.Embed(VOCAB, VOCAB)(tokens).cumsum(1)

    variables = initialised(Averaging(), TOKENS)
    common.assert_decodes_like(
        jb.from_linen(Averaging(), variables), jax.jit(lambda x: Averaging().apply(variables, x))
    )


class Translator(nn.Module):
    attention: type
    cached: bool = False

    def setup(self):
        self.embed, self.head = nn.Embed(VOCAB, WIDTH), nn.Dense(VOCAB)
        self.encoder = self.attention(HEADS)
        self.past = self.attention(HEADS, decode=self.cached)
        self.cross = (
            OURS(HEADS, decode=self.cached, cross=True) if self.attention is OURS else STOCK(HEADS)
        )

    def encode(self, source, source_mask):
        return self.embed(source) + self.encoder(
            self.embed(source), mask=source_mask[:, None, None]
        )

    def decode(self, tokens, memory, memory_mask):
        x = self.embed(tokens)
        x += self.past(x, mask=nn.make_causal_mask(tokens))
        return 3 * self.head(x + self.cross(x, memory, mask=memory_mask[:, None, None]))

    def __call__(self, source, tokens):
        return self.decode(tokens, self.encode(source, source >= 0), source >= 0)


@pytest.mark.parametrize("attention", [STOCK, OURS])
def test_encoder_decoder(attention):
    module = Translator(attention)
    variables = initialised(module, TOKENS, TOKENS)
    model = jb.from_linen(
        Translator(attention, cached=True), variables, encode="encode", start_id=0
    )
    common.assert_translates_like(model, jax.jit(lambda *inputs: module.apply(variables, *inputs)))


def test_ragged_sources_are_refused_if_the_decoder_cannot_mask_them():
    variables = initialised(Translator(STOCK), TOKENS, TOKENS)

    def call(module, tokens, memory):
        return module.decode(tokens, memory, jnp.ones(memory.shape[:2], bool))

    model = jb.from_linen(
        Translator(STOCK, True), variables, call=call, encode="encode", start_id=0
    )
    with pytest.raises(ValueError, match="source_mask"):
        jb.beam_search(model, PROMPTS, **SETTINGS)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"call": lambda module, tokens: module(tokens, train=False)[:, -1]}, "logits"),
        ({"start_id": 0}, "encode"),
        ({"encode": "encode"}, "no method"),
        ({"trian": False}, "trian"),
    ],
)
def test_mistakes_are_named(keywords, message):
    module, variables, _ = build()
    with pytest.raises((TypeError, ValueError), match=message):
        jb.from_linen(module, variables, **keywords)


def test_the_checker_finds_positions_that_do_not_advance():
    module, variables, forward = build()
    assert jb.check_model(jb.from_linen(module, variables), TOKENS, forward) < 1e-4
    stuck = jb.from_linen(
        module, variables, call=lambda module, tokens: module(tokens, train=False)
    )
    with pytest.raises(jb.CacheMismatch, match=r"position 2 of example 0.*before any reordering"):
        jb.check_model(stuck, np.asarray(TOKENS), forward)


def test_cross_attention_keeps_no_keys_of_the_inputs_that_init_saw():
    x, source = weights([jax.ShapeDtypeStruct((2, n, WIDTH), np.float32) for n in (1, 5)])
    layer = OURS(HEADS, decode=True, cross=True)
    variables = initialised(layer, x, np.ones_like(source))
    got, _ = jax.jit(lambda: layer.apply(variables, x, source, mutable=["cache"]))()
    assert_same(got, jax.jit(STOCK(HEADS).apply)(variables, x, source), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("decode", [False, True])
def test_beam_aware_attention_honours_the_stock_settings(decode):
    def doubled():
        return lambda *operands: 2 * jnp.einsum(*operands)

    settings = {"qk_attn_weights_einsum_cls": doubled, "attn_weights_value_einsum_cls": doubled}
    x = weights(jax.ShapeDtypeStruct((2, 3, WIDTH), np.float32))
    params = initialised(STOCK(HEADS), x)

    def outputs(kind):
        layer, seen = kind(HEADS, decode=decode, **settings), []
        cache = layer.apply(params, x, mutable=["cache"])[1]
        for part in jnp.split(x, 3, axis=1) if decode else [x]:
            with pytest.warns(DeprecationWarning, match="inputs_kv"):
                y, cache = layer.apply(params | cache, part, inputs_kv=-part, mutable=["cache"])
            seen.append(y)
        return seen

    assert_same(*(jax.jit(outputs, static_argnums=0)(kind) for kind in (OURS, STOCK)), 1e-5)
    with pytest.raises(ValueError, match="deterministic"):
        initialised(OURS(HEADS, decode=decode, dropout_rate=0.5), x)
