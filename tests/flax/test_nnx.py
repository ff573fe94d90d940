import inspect

import jax
import jax.numpy as jnp
import pytest

import jaxbeam as jb
from tests.flax import common
from tests.flax.common import HEADS, VOCAB, WIDTH
from tests.tables import assert_same

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

STOCK, OURS = nnx.MultiHeadAttention, jb.nnx.MultiHeadAttention
TOKENS = jnp.array([[3, 4, 5], [6, 7, 8]])


class Layer(nnx.Module):
    def __init__(self, attention, rngs, **settings):
        self.attention = attention(HEADS, WIDTH, rngs=rngs, **settings)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(x, mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.linear(jnp.tanh(x))


class LanguageModel(nnx.Module):
    def __init__(self, decode, attention=STOCK, stacked=False, counts=False, **settings):
        rngs = nnx.Rngs(0)
        self.embed, self.place = nnx.Embed(VOCAB, WIDTH, rngs=rngs), nnx.Embed(32, WIDTH, rngs=rngs)
        self.head, self.stacked = nnx.Linear(WIDTH, VOCAB, rngs=rngs), stacked
        self.counter = nnx.Variable(jnp.int32(0)) if counts and decode else None

        def layer(key):
            return Layer(attention, nnx.Rngs(key), decode=decode, **settings)

        keys = jax.random.split(jax.random.key(1))
        self.layers = nnx.vmap(layer)(keys) if stacked else nnx.Sequential(*map(layer, keys))

    def __call__(self, tokens, positions=None):
        if self.counter is not None:
            positions = self.counter[...][None, None]
            self.counter[...] += 1
        x = self.embed(tokens) + self.place(
            jnp.arange(tokens.shape[1]) if positions is None else positions
        )
        if self.stacked:
            return self.head(
                nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)
            )
        return self.head(self.layers(x))


def pure(module):
    graph, state = nnx.split(module)
    return jax.jit(lambda *inputs: nnx.merge(graph, jax.tree.map(lambda x: x, state))(*inputs))


@pytest.mark.parametrize(
    "settings",
    [
        {"counts": True},
        {"stacked": True},
        {"attention": OURS, "stacked": True},
        {"attention": OURS, "num_kv_heads": 1, "rotary": 100.0, "window": 3},
    ],
    ids=["counter", "stacked", "ours-stacked", "ours-grouped-rotary-window"],
)
def test_decodes_like_a_search_without_a_cache_and_leaves_the_module_alone(settings):
    module = LanguageModel(True, **settings)
    graph, state = nnx.graphdef(module), jax.tree.map(lambda x: x, nnx.state(module))
    model = jb.from_nnx(module)
    common.assert_decodes_like(model, pure(LanguageModel(False, **settings)))
    assert common.way(model) == common.FASTEST
    assert nnx.graphdef(module) == graph
    assert_same(nnx.state(module), state, atol=0)


def test_stacked_layers_split_many_samples_into_partitions():
    decoding, plain = (LanguageModel(x, attention=OURS, stacked=True) for x in (True, False))
    common.assert_samples_like(jb.from_nnx(decoding), pure(plain))


def test_a_module_that_was_not_built_for_decoding_reads_the_whole_sequence():
    module = LanguageModel(False)
    common.assert_decodes_like(jb.from_nnx(module), pure(module))


def test_beam_aware_attention_has_the_stock_parameters_and_gradients():
    stock, ours = (
        LanguageModel(False, attention, normalize_qk=True) for attention in (STOCK, OURS)
    )
    assert_same(nnx.state(ours), nnx.state(stock))
    gradient = nnx.jit(nnx.grad(lambda module: (module(TOKENS) ** 2).mean()))
    assert_same(gradient(ours), gradient(stock), 1e-4)


@pytest.mark.parametrize("attention", [STOCK, OURS])
@pytest.mark.parametrize("setting", ["dtype", "param_dtype"])
def test_bfloat16(attention, setting):
    cached, full = (
        LanguageModel(decode, attention, **{setting: jnp.bfloat16}) for decode in (True, False)
    )
    assert jb.check_model(jb.from_nnx(cached), TOKENS, pure(full), atol=0.1) < 0.1


class Recurrent(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.head = (
            nnx.Embed(VOCAB, WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, VOCAB, rngs=rngs),
        )
        self.cell = nnx.GRUCell(WIDTH, WIDTH, rngs=rngs)

    def init_cache(self, batch_size):
        self.carry = nnx.Cache(jnp.ones((batch_size, WIDTH)))

    def __call__(self, tokens):
        self.carry[...], x = self.cell(self.carry[...], self.embed(tokens[:, 0]))
        return 5 * self.head(x)[:, None]


def test_recurrent_cell():
    module = Recurrent()

    def forward(tokens):
        twin = nnx.clone(module)
        twin.init_cache(len(tokens))
        return jnp.concatenate([twin(tokens[:, i, None]) for i in range(tokens.shape[1])], axis=1)

    common.assert_decodes_like(jb.from_nnx(module), forward)


class Translator(nnx.Module):
    def __init__(self, attention, decode):
        rngs = nnx.Rngs(0)
        self.embed, self.head = (
            nnx.Embed(VOCAB, WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, VOCAB, rngs=rngs),
        )
        self.encoder = attention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.past = attention(HEADS, WIDTH, decode=decode, rngs=rngs)
        crossing = {"decode": decode, "cross": True} if attention is OURS else {"decode": False}
        self.cross = attention(HEADS, WIDTH, rngs=rngs, **crossing)

    def encode(self, source, mask):
        return self.embed(source) + self.encoder(self.embed(source), mask=mask[:, None, None])

    def decode(self, tokens, encoded, source_mask):
        x = self.embed(tokens)
        x += self.past(x, mask=nnx.make_causal_mask(tokens))
        return 3 * self.head(x + self.cross(x, encoded, mask=source_mask[:, None, None]))

    def __call__(self, source, tokens):
        return self.decode(tokens, self.encode(source, source >= 0), source >= 0)


@pytest.mark.parametrize("attention", [STOCK, OURS])
def test_encoder_decoder(attention):
    model = jb.from_nnx(Translator(attention, True), encode="encode", start_id=0)
    common.assert_translates_like(model, pure(Translator(attention, False)))


class Causal(nnx.Module):
    def __init__(self, decode):
        self.embed = nnx.Embed(VOCAB, VOCAB + 1, rngs=nnx.Rngs(0))
        self.attention = STOCK(
            HEADS, VOCAB + 1, out_features=VOCAB, decode=decode, rngs=nnx.Rngs(1)
        )

    def __call__(self, tokens):
        return 5 * self.attention(self.embed(tokens), is_causal=True)


@pytest.mark.skipif(
    "is_causal" not in inspect.signature(STOCK.__call__).parameters,
    reason="this Flax has no is_causal",
)
def test_the_is_causal_trap_is_avoided_by_the_adapter_and_caught_by_the_checker():
    forward = pure(Causal(False))
    common.assert_decodes_like(jb.from_nnx(Causal(True)), forward)

    module = Causal(True)
    module.attention.init_cache((2, 16, VOCAB + 1))
    graph, cache, weights = nnx.split(module, nnx.Cache, ...)

    def tokens_to_scores(ids, cache):
        live = nnx.merge(graph, cache, weights)
        return live(ids)[:, 0], nnx.state(live, nnx.Cache)

    by_hand = jb.from_closure(tokens_to_scores, cache)
    stepper = nnx.clone(module)
    second = [stepper(TOKENS[:, i, None]) for i in range(2)][1]
    # Flax 0.12.8 has the fault, and 0.12.12 does not.
    if jnp.allclose(second[:, 0], forward(TOKENS)[:, 1], atol=1e-4):
        assert jb.check_model(by_hand, TOKENS, forward) < 1e-4
    else:
        with pytest.raises(jb.CacheMismatch, match="is_causal"):
            jb.check_model(by_hand, TOKENS, forward)


class Scaled(STOCK):
    def __call__(self, x, **options):
        index = self.cache_index[...] if options["decode"] else jnp.arange(x.shape[1])[:, None]
        return super().__call__(x * jnp.cos(index), **options)


class Told(nnx.Module):
    """Its layer is built not to decode, and it keeps its cache's sizes as plain numbers."""

    def __init__(self, attention):
        self.embed = nnx.Embed(VOCAB, VOCAB + 1, rngs=nnx.Rngs(0))
        self.attention = attention(HEADS, VOCAB + 1, None, VOCAB, decode=False, rngs=nnx.Rngs(1))
        self.unused = attention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(2))

    def init_cache(self, batch_size, max_length):
        self.sizes = batch_size, max_length

    def __call__(self, tokens, decode=False):
        mask = nnx.make_causal_mask(tokens)
        return 9 * self.attention(self.embed(tokens), mask=mask, decode=decode)


@pytest.mark.slow
@pytest.mark.parametrize("attention", [Scaled, OURS])
def test_a_decode_parameter_turns_layers_on(attention):
    model = jb.from_nnx(Told(attention))
    assert common.way(model) == common.FASTEST
    common.assert_decodes_like(model, pure(Told(attention)))


def test_a_counter_that_is_a_plain_number_is_refused():
    class Counting(Recurrent):
        def __init__(self):
            self.seen = 0

        def __call__(self, tokens):
            self.seen += 1
            return self.carry[...][:, None]

    with pytest.raises(ValueError, match=r"seen.*nnx\.Cache"):
        common.way(jb.from_nnx(Counting()))


@pytest.mark.slow
def test_beam_aware_attention_takes_the_stock_keywords():
    stock, ours = (x(HEADS, WIDTH, dropout_rate=0.5, rngs=nnx.Rngs(0)) for x in (STOCK, OURS))
    x, names = jnp.arange(48.0).reshape(2, 3, WIDTH) / 48, inspect.signature(STOCK.__call__)
    options = {name: None for name in names.parameters if name.endswith("sharding")}
    options |= {"decode": False, "deterministic": False}
    assert_same(*(nnx.jit(lambda layer: layer(x, **options))(y) for y in (ours, stock)), 1e-5)
    with pytest.raises(ValueError, match="deterministic"):
        jax.eval_shape(lambda: ours(x, decode=False))
