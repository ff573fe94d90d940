"""Llama checkpoints, as the shared blocks see them."""

from typing import Any

import numpy as np

from jaxbeam.cache.attention import rotary_frequencies
from jaxbeam.models.architecture import ACTIVATIONS, Architecture
from jaxbeam.models.config import Config
from jaxbeam.models.weights import Weights

CLASSES = ("LlamaForCausalLM", "LLaMAForCausalLM")


def architecture(config: Config) -> Architecture:
    config.expect(rope_interleaved=False, partial_rotary_factor=1.0, sliding_window=None)
    d_model, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", d_model // heads)
    return Architecture(
        vocab_size=config.size("vocab_size"),
        d_model=d_model,
        d_ff=config.size("intermediate_size"),
        num_layers=config.size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=config.size("num_key_value_heads", heads),
        head_dim=head_dim,
        activation=config.one_of("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
        centered_norm=False,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        query_scale=head_dim**-0.5,
        max_length=config.size("max_position_embeddings", 2048),
        rotary_frequencies=tuple(_frequencies(config, head_dim).tolist()),
    )


def _frequencies(config: Config, head_dim: int) -> np.ndarray:
    section = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
    rope = Config(
        config.name, {f"{section}.{key}": x for key, x in config.get(section, {}).items()}
    )
    rope.expect(**{f"{section}.partial_rotary_factor": 1.0})

    def setting(name: str) -> Any:
        return rope.get(f"{section}.{name}")

    kinds = ("default", "linear", "llama3")
    kind = rope.one_of(
        f"{section}.rope_type", kinds, rope.one_of(f"{section}.type", kinds, "default")
    )
    base = rope.get(f"{section}.rope_theta", config.get("rope_theta", 10000.0))
    frequencies = rotary_frequencies(head_dim, base)
    if kind == "default":
        return frequencies
    kept: Any = 0.0
    if kind == "llama3":  # Fast waves are kept, slow ones stretched, and those between blended.
        turns = setting("original_max_position_embeddings") * frequencies / (2 * np.pi)
        low, high = setting("low_freq_factor"), setting("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / setting("factor"))


def parameters(config: Config, arch: Architecture, weights: Weights) -> dict[str, Any]:
    d_model, queries, keys = (
        arch.d_model,
        arch.num_heads * arch.head_dim,
        arch.num_kv_heads * arch.head_dim,
    )

    def layer(name: str) -> dict[str, Any]:
        def dense(block: str, inputs: int, **outputs: int) -> Any:
            bias = config.get("mlp_bias" if block == "mlp" else "attention_bias", False)
            parts = [(f"{name}.{block}.{part}_proj", size) for part, size in outputs.items()]
            return weights.dense(inputs, parts, bias=bias)

        return {
            "attention_norm": weights.norm(f"{name}.input_layernorm", d_model),
            "qkv": dense("self_attn", d_model, q=queries, k=keys, v=keys),
            "out": dense("self_attn", queries, o=d_model),
            "mlp_norm": weights.norm(f"{name}.post_attention_layernorm", d_model),
            "up": dense("mlp", d_model, gate=arch.d_ff, up=arch.d_ff),
            "down": dense("mlp", arch.d_ff, down=d_model),
        }

    norm = weights.norm("model.norm", d_model)
    head = "model.embed_tokens" if config.get("tie_word_embeddings", False) else "lm_head"
    return {
        "embedding": weights.embedding("model.embed_tokens", arch.vocab_size, d_model),
        "head": weights.head(head, arch.vocab_size, norm),
        "decoder": {
            "norm": norm,
            **{f"layer_{i}": layer(f"model.layers.{i}") for i in range(arch.num_layers)},
        },
    }
