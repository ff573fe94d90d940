"""T5 checkpoints, the gated v1.1 and FLAN variants too, as the shared blocks see them."""

from typing import Any

from jaxbeam.models.architecture import Architecture
from jaxbeam.models.config import Config
from jaxbeam.models.weights import Weights

CLASSES = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-relu": "relu",
    "gated-gelu": "gelu_new",
    "gated-silu": "silu",
}


def architecture(config: Config) -> Architecture:
    feed_forward = config.one_of("feed_forward_proj", _ACTIVATIONS, "relu")
    activation, gated = _ACTIVATIONS[feed_forward], feed_forward.startswith("gated")
    config.expect(dense_act_fn=activation, is_gated_act=gated, is_encoder_decoder=True)
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return Architecture(
        vocab_size=config.get("vocab_size"),
        width=config.get("d_model"),
        hidden=config.get("d_ff"),
        layers=config.get("num_decoder_layers", config.get("num_layers")),
        encoder_layers=config.get("num_layers"),
        heads=config.get("num_heads"),
        key_heads=config.get("num_heads"),
        depth=config.get("d_kv"),
        activation=activation,
        gated=gated,
        centered_norm=False,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
        query_scale=1.0,
        output_scale=config.get("d_model") ** -0.5 if scaled else 1.0,
        relative_buckets=config.get("relative_attention_num_buckets", 32),
        relative_distance=config.get("relative_attention_max_distance", 128),
    )


def parameters(config: Config, arch: Architecture, weights: Weights) -> dict[str, Any]:
    width, inner = arch.width, arch.heads * arch.depth

    def into_heads(name: str, parts: str) -> Any:
        return weights.dense(width, [(f"{name}.{part}", inner) for part in parts])

    def layer(name: str, cross: bool) -> dict[str, Any]:
        mlp = f"{name}.{2 if cross else 1}"
        ups = ("wi_0", "wi_1") if arch.gated else ("wi",)
        own = {
            "attention_norm": weights.norm(f"{name}.0.layer_norm", width),
            "qkv": into_heads(f"{name}.0.SelfAttention", "qkv"),
            "out": weights.dense(inner, [(f"{name}.0.SelfAttention.o", width)]),
            "mlp_norm": weights.norm(f"{mlp}.layer_norm", width),
            "up": weights.dense(width, [(f"{mlp}.DenseReluDense.{up}", arch.hidden) for up in ups]),
            "down": weights.dense(arch.hidden, [(f"{mlp}.DenseReluDense.wo", width)]),
        }
        if not cross:
            return own
        return own | {
            "cross_norm": weights.norm(f"{name}.1.layer_norm", width),
            "cross_q": into_heads(f"{name}.1.EncDecAttention", "q"),
            "cross_kv": into_heads(f"{name}.1.EncDecAttention", "kv"),
            "cross_out": weights.dense(inner, [(f"{name}.1.EncDecAttention.o", width)]),
        }

    def stack(name: str, layers: int) -> dict[str, Any]:
        bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return {
            "relative_bias": weights.array(bias, arch.relative_buckets, arch.heads),
            "norm": weights.norm(f"{name}.final_layer_norm", width),
            **{
                f"layer_{i}": layer(f"{name}.block.{i}.layer", name == "decoder")
                for i in range(layers)
            },
        }

    # transformers 5 saves every T5 as tied, and keeps the head of those that are not.
    own_head = weights.has("lm_head.weight") or not config.get("tie_word_embeddings", True)
    norm = weights.norm("decoder.final_layer_norm", width)
    return {
        "embedding": weights.embedding("shared", arch.vocab_size, width),
        "head": weights.head("lm_head" if own_head else "shared", arch.vocab_size, norm),
        "encoder": stack("encoder", arch.encoder_layers),
        "decoder": stack("decoder", arch.layers),
    }
