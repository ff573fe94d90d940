"""A source apart from the prompt."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from tests import kinds
from tests.tables import assert_same, log_softmax

KEY, SOURCES = jax.random.key(0), [[5, 9, 200, 31], [12]]
PROMPTS, FRAMES = [[0, 3, 4], [0]], np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")


def test_a_decoder_prompt_is_read_like_any_prompt_and_is_no_part_of_the_output(tiny_model):
    model, settings = tiny_model("t5"), {"max_new_tokens": 5, "eos_id": ()}
    whole = jb.greedy(model, SOURCES, **settings)
    assert_same(jb.greedy(model, [[0], [0]], source=SOURCES, **settings), whole, atol=0)

    (first,), (second,) = whole.to_lists()
    prompts, ids = [[0, *first[:2]], [0]], np.int32([SOURCES[0], [0, 0, 0, 12]])
    rest = jb.greedy(
        model, prompts, source=ids, source_mask=ids > 0, **settings | {"max_new_tokens": [3, 5]}
    )
    assert rest.to_lists() == [[first[2:]], [second]]
    scored = jb.score(model, prompts, [first[2:], second], source=SOURCES)
    np.testing.assert_allclose(scored.scores, rest.scores, atol=1e-4)
    np.testing.assert_allclose(
        rest.token_log_probs[0, 0, :3], whole.token_log_probs[0, 0, 2:], atol=1e-4
    )


class Transcriber(nn.Module):
    cached: bool = False

    def setup(self):
        self.project, self.embed, self.head = nn.Dense(4), nn.Embed(7, 4), nn.Dense(7)
        self.past = jb.linen.MultiHeadDotProductAttention(1, decode=self.cached, rotary=10.0)
        self.cross = jb.linen.MultiHeadDotProductAttention(1, decode=self.cached, cross=True)

    def encode(self, source):
        return self.project(source["frames"])

    def decode(self, tokens, encoded):
        x = self.embed(tokens)
        x += self.past(x, mask=nn.make_causal_mask(tokens))
        return self.head(x + self.cross(x, encoded))

    def __call__(self, tokens, source):
        return self.decode(tokens, self.encode(source))


class Conditioned(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, tokens, source):
        x = nn.Embed(7, 4)(tokens) + source["frames"].mean(1, keepdims=True)
        x += nn.MultiHeadDotProductAttention(1, decode=self.decode)(
            x, mask=nn.make_causal_mask(tokens)
        )
        return nn.Dense(7)(x)


@pytest.mark.parametrize(
    ("module", "adapt"),
    [
        (
            Transcriber(),
            lambda variables: jb.from_linen(Transcriber(True), variables, encode="encode"),
        ),
        (Conditioned(), lambda variables: jb.from_linen(Conditioned(), variables)),
    ],
    ids=["encoder", "decoder-only"],
)
def test_an_adapter_hands_on_any_pytree(module, adapt):
    source = {"frames": FRAMES}
    variables = kinds.weights(jax.eval_shape(module.init, KEY, np.zeros((2, 1), np.int32), source))
    model = adapt(variables)
    result = jb.beam_search(model, PROMPTS, source=source, num_beams=2, max_new_tokens=4)
    outputs = [hypotheses[1] for hypotheses in result.to_lists()]
    tokens = np.int32([(a + b + [0, 0])[:7] for a, b in zip(PROMPTS, outputs, strict=True)])
    full = log_softmax(np.asarray(jax.jit(module.apply)(variables, tokens, source)))
    expected = [full[b, len(PROMPTS[b]) - 1 + np.arange(4), outputs[b]] for b in range(2)]
    np.testing.assert_allclose(np.asarray(result.token_log_probs)[:, 1], expected, atol=1e-4)
    scored = jb.score(model, PROMPTS, outputs, source=source)
    np.testing.assert_allclose(np.asarray(scored.token_log_probs)[:, 0], expected, atol=1e-4)


def test_draws_follow_the_source_and_not_its_place():
    def flat(tokens, lengths, source):
        return jnp.zeros((len(source), 7))

    def draw(frames):
        model = jb.from_function(flat, takes_source=True)
        return jb.sample(model, [[0], [0]], source=frames, prng_key=KEY, max_new_tokens=8)

    first, second = draw(FRAMES).to_lists()
    assert first != second
    assert jax.jit(draw)(FRAMES[::-1]).to_lists() == [second, first]


def test_a_request_may_bring_keys_and_lists_of_numbers():
    def pick(tokens, lengths, source):
        return source["logits"] + 0 * jax.vmap(jax.random.uniform)(source["key"])[:, None]

    engine = jb.Engine(
        jb.from_function(pick, takes_source=True), search=jb.greedy, max_new_tokens=1
    )
    for logits in ([0.0, 1.0], [1.0, 0.0]):
        engine.add([0], source={"logits": logits, "key": KEY})
    assert [update.tokens for update in engine.step()] == [[1], [0]]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("gpt2", SOURCES, "takes no source"),
        ("t5", SOURCES[:1], "a row for each of the 2 prompts"),
        ("t5", {"frames": FRAMES, "rate": 16000}, r"source\['rate'\]"),
        ("t5", [[5], [260]], "source holds id 260"),
        ("t5", [[5], []], r"source\[1\] is empty"),
        ("t5", FRAMES, "must be token ids"),
    ],
)
def test_a_bad_source_is_named(tiny_model, name, source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jb.greedy(tiny_model(name), PROMPTS, source=source, max_new_tokens=2)
