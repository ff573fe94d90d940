"""Other people's models, adapted by the very recipes that the manual prints.

Each builder imports its own packages. A `tiny` model has random weights and needs no network.
"""

import dataclasses
import functools
import pathlib
import re
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxbeam as jb

PAGE = pathlib.Path(__file__).parents[1] / "docs/explicit-caches.md"


@dataclasses.dataclass
class Adapted:
    """A model, its cache-free `forward(tokens, source)`, and its own way to decode.

    `generate(prompts, source, beams, steps)` returns a function that gives the new tokens.
    """

    model: jb.Model
    forward: Callable
    generate: Callable | None = None
    source: Callable = lambda prompts: None
    has_beams: bool = False


def recipe(title):
    page = PAGE.read_text(encoding="utf-8")
    return re.search(rf"### {title}\n.*?```py\n(.*?)```", page, re.DOTALL)[1]


def _follow(title, **names):
    names |= {"jax": jax, "jnp": jnp, "jb": jb, "Partial": jax.tree_util.Partial}
    exec(recipe(title), names)
    return names["model"]


def _padded(sequences, on_left):
    width = max(map(len, sequences))
    pads = [(width - len(x), 0) if on_left else (0, width - len(x)) for x in sequences]
    ids, ones = sequences, [np.ones_like(x) for x in sequences]
    return [np.int32(list(map(np.pad, rows, pads))) for rows in (ids, ones)]


def _hf_model(kind, name, tiny, **sizes):
    import transformers

    kind = getattr(transformers, kind)
    return kind(kind.config_class(**sizes)) if tiny else kind.from_pretrained(name)


def _hf_generate(hf, inputs, beams, steps, **settings):
    """`generate` under `jit`. Its EOS is an id that no model has, so that it takes every step."""
    from transformers import FlaxGenerationMixin, GenerationConfig

    config = GenerationConfig(
        num_beams=beams, max_new_tokens=steps, eos_token_id=10**6, pad_token_id=0, **settings
    )

    @jax.jit
    def generate(params, ids, mask=None):
        masks = {} if mask is None else {"attention_mask": mask}
        return FlaxGenerationMixin.generate(hf, ids, config, params=params, **masks)

    return lambda: np.asarray(generate(hf.params, *inputs).sequences)[:, -steps:].tolist()


def gpt2(tiny):
    sizes = {"vocab_size": 99, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    hf = _hf_model("FlaxGPT2LMHeadModel", "openai-community/gpt2", tiny, **sizes)
    return Adapted(
        _follow("transformers' GPT-2", hf=hf),
        lambda tokens, _: hf(tokens).logits,
        lambda prompts, _, *sizes: _hf_generate(hf, _padded(prompts, True), *sizes),
        has_beams=True,
    )


def t5(tiny):
    sizes = {"vocab_size": 99, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    hf = _hf_model("FlaxT5ForConditionalGeneration", "google-t5/t5-small", tiny, **sizes)
    return Adapted(
        _follow("transformers' T5", hf=hf),
        lambda tokens, source: hf(np.int32([source]), decoder_input_ids=tokens).logits,
        lambda _, source, *sizes: _hf_generate(
            hf, _padded(source, False), *sizes, decoder_start_token_id=0
        ),
        source=lambda prompts: prompts[::-1],
        has_beams=True,
    )


def whisper(tiny):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 2, "max_source_positions": 10}
    sizes |= {"vocab_size": 99, "pad_token_id": 0, "init_std": 0.5}
    hf = _hf_model("FlaxWhisperForConditionalGeneration", "openai/whisper-base", tiny, **sizes)
    frames = (hf.config.num_mel_bins, 2 * hf.config.max_source_positions)
    return Adapted(
        _follow("transformers' Whisper", hf=hf),
        lambda tokens, source: hf(source[None], tokens).logits,
        lambda _, source, *sizes: _hf_generate(hf, [source], *sizes, decoder_start_token_id=0),
        source=lambda x: np.float32(np.random.default_rng(0).normal(size=(len(x), *frames))),
        has_beams=True,
    )


def _as_text(prompts):
    return [" ".join(map(str, prompt[1:])) for prompt in prompts]  # The samplers add a BOS.


def _numbers(vocab_size, bos):
    """A tokenizer whose words are the ids themselves."""
    return types.SimpleNamespace(
        pad_id=lambda: 0,
        bos_id=lambda: bos,
        eos_id=lambda: 1,
        GetPieceSize=lambda: vocab_size,
        EncodeAsIds=lambda text: list(map(int, text.split())),
        DecodeIds=lambda ids: " ".join(map(str, ids)),
    )


def _random_like(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.05, x.shape), x.dtype), shapes)


def deepmind_gemma(tiny):
    from gemma import gm

    config = gm.nn.Gemma3_270M.config
    if tiny:
        sizes = {"num_embed": 128, "embed_dim": 16, "hidden_dim": 16, "head_dim": 8}
        layers = config.attention_types[4:6]
        config = dataclasses.replace(config, attention_types=layers, sliding_window_size=4, **sizes)
    gemma = gm.nn.Gemma3_270M(config=config, dtype=jnp.float32)
    shapes = jax.eval_shape(gemma.init, jax.random.key(0), np.ones((1, 2), np.int32))
    params = _random_like(shapes["params"])

    class Tokenizer(gm.text.Gemma3Tokenizer):
        _sp = _numbers(config.num_embed, bos=2)

    def generate(prompts, _, beams, steps):
        width = max(map(len, prompts))
        sizes = {"cache_length": width + steps + 1, "max_out_length": steps, "pad_length": width}
        sampler = gm.text.Sampler(model=gemma, params=params, tokenizer=Tokenizer(), **sizes)
        sample = functools.partial(sampler.sample, _as_text(prompts), return_state=True)
        return lambda: np.asarray(sample(max_new_tokens=steps).state.predicted_tokens).tolist()

    return Adapted(
        _follow("DeepMind's gemma", gemma=gemma, params=params),
        lambda tokens, _: gemma.apply({"params": params}, tokens).logits,
        generate,
    )


def _random_nnx(make):
    from flax import nnx

    graph, shapes = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
    return nnx.merge(graph, _random_like(shapes))


def flax_gemma(tiny):
    """Needs examples/gemma of google/flax on the path."""
    import sampler
    import transformer
    from flax import nnx

    sizes = {"num_embed": 128, "embed_dim": 16, "hidden_dim": 16, "head_dim": 8} if tiny else {}
    config = transformer.TransformerConfig.gemma3_270m(**sizes)
    gemma = _random_nnx(functools.partial(transformer.Transformer, config))

    def forward(tokens, _):
        steps = tokens.shape[1]
        return gemma(tokens, jnp.arange(steps)[None], None, jnp.tri(steps, dtype=bool)[None])[0]

    def generate(prompts, _, beams, steps):
        size, vocab = max(map(len, prompts)) + steps, _numbers(config.num_embed, bos=2)
        own = sampler.Sampler(transformer=gemma, vocab=vocab, cache_size=size)
        ids, settings = list(map(jnp.int32, prompts)), (False, None, 0.0, 1.0, jax.random.key(0))

        def sample():  # Its `__call__` fails unless it also copies every logit to a Python list.
            state = own.init_sample_state(ids, size - 1, *settings)
            tokens = np.asarray(own._compiled_sample_fn(*nnx.split(gemma), state).token_buffer)
            return [row[len(x) :][:steps].tolist() for row, x in zip(tokens, prompts, strict=True)]

        return sample

    return Adapted(_follow("Flax's gemma example", gemma=gemma), forward, generate)


def bonsai_qwen3(tiny):
    """Needs jax-ml/bonsai on the path."""
    from bonsai.models.qwen3 import modeling

    sizes = {"vocab_size": 128, "emb_dim": 16, "mlp_dim": 16, "num_layers": 2} if tiny else {}
    config = dataclasses.replace(modeling.ModelConfig.qwen3_0_6b(), **sizes)
    qwen = _random_nnx(functools.partial(modeling.Qwen3, config))

    def forward(tokens, _):  # It cannot run without a cache, so all tokens go into an empty one.
        cache = modeling.init_cache(config, *tokens.shape, 0, jnp.float32)
        return qwen(tokens, cache=cache, segment_ids=jnp.ones_like(tokens))

    def generate(prompts, _, beams, steps):
        def loop():  # as in its example: one jitted call for each token
            tokens, outputs = _padded(prompts, on_left=True)[0], []
            cache = modeling.init_cache(config, *tokens.shape, steps, jnp.float32)
            for _ in range(steps):
                logits, cache = modeling.forward(qwen, cache, tokens, 0)
                outputs.append(tokens := logits.argmax(1, keepdims=True))
            return np.concatenate(outputs, 1).tolist()

        return loop

    return Adapted(_follow("bonsai's Qwen3", qwen=qwen, modeling=modeling), forward, generate)


def equinox(tiny):
    """Equinox comes with no language model, so this one is made of its stock layers."""
    import equinox as eqx

    class Decoder(eqx.Module):
        tokens: eqx.nn.Embedding
        positions: eqx.nn.Embedding
        attention: eqx.nn.MultiheadAttention
        head: eqx.nn.MLP
        width: int

        def init_cache(self, length):
            return jnp.zeros((length, self.width))

        def __call__(self, tokens, positions, mask, cache=None, index=0):
            x = jax.vmap(self.tokens)(tokens) + jax.vmap(self.positions)(positions)
            cache = x if cache is None else jax.lax.dynamic_update_slice(cache, x, (index, 0))
            return jax.vmap(self.head)(x + self.attention(x, cache, cache, mask)), cache

    keys, (vocab, width) = jax.random.split(jax.random.key(0), 4), (99, 8) if tiny else (32000, 512)
    lm = Decoder(
        eqx.nn.Embedding(vocab, width, key=keys[0]),
        eqx.nn.Embedding(512, width, key=keys[1]),
        eqx.nn.MultiheadAttention(2, width, key=keys[2]),
        eqx.nn.MLP(width, vocab, width, 1, key=keys[3]),
        width,
    )

    def forward(tokens, _):
        steps = tokens.shape[1]
        return lm(tokens[0], jnp.arange(steps), jnp.tri(steps, dtype=bool))[0][None]

    return Adapted(_follow("Equinox", lm=lm), forward)


BUILDERS = {
    x.__name__: x for x in (gpt2, t5, whisper, deepmind_gemma, flax_gemma, bonsai_qwen3, equinox)
}


def largest_error(adapted, prompts, source, result):
    """Compares each example's best output with the forward pass on that example alone."""
    errors, width = [], max(map(len, prompts)) + result.tokens.shape[2]
    for b, (prompt, (output, *_)) in enumerate(zip(prompts, result.to_lists(), strict=True)):
        tokens = jnp.int32([(prompt + output + [2] * width)[:width]])
        logits = adapted.forward(tokens, None if source is None else source[b])[0]
        steps = np.arange(len(output))
        expected = np.asarray(jax.nn.log_softmax(logits[len(prompt) - 1 + steps]))[steps, output]
        errors.append(np.abs(np.asarray(result.token_log_probs)[b, 0, steps] - expected).max())
    return float(np.max(errors))
